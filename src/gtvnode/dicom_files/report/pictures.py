"""Projections and fused slices with the lesions drawn in, as a radiologist expects to see them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import contourpy
import numpy as np
import shapely
import SimpleITK as sitk
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

from gtvnode.dicom_files.result import Result
from gtvnode.engine.features import label_boxes
from gtvnode.engine.findings import Point
from gtvnode.engine.volumes import points_mm, resample_like, to_array

VIEW_PIXELS = 440
MIP_HEIGHT_PIXELS = 760
MIP_SUV = 8.0
CT_WINDOW_HU = (-160, 240)
REGION_COLOUR, CANDIDATE_COLOUR = "#2563EB", "#D97706"
_OVERSAMPLING = 2  # Pillow draws lines without smoothing

_LEFT, _POSTERIOR, _SUPERIOR = np.eye(3)


@dataclass(frozen=True)
class Plane:
    name: str
    rightwards: np.ndarray
    downwards: np.ndarray
    letters: str  # of the directions at the left and the right edge


AXIAL = Plane("Axial", _LEFT, _POSTERIOR, "RL")
CORONAL = Plane("Coronal", _LEFT, -_SUPERIOR, "RL")
SAGITTAL = Plane("Sagittal", _POSTERIOR, -_SUPERIOR, "AP")


@cache
def font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)


def fuse(suv: np.ndarray, hu: np.ndarray | None, top_suv: float) -> np.ndarray:
    """RGB bytes: the PET in hot metal from 0 to `top_suv`, over the CT in a soft-tissue window."""
    heat = np.clip(suv / top_suv, 0, 1)[..., None]
    colour = np.clip(heat * 2.6 - (0, 0.9, 1.7), 0, 1)
    if hu is not None:
        grey = np.interp(hu, CT_WINDOW_HU, (0, 0.85))[..., None]
        opacity = np.clip(heat * 2, 0, 0.75)
        colour = grey * (1 - opacity) + colour * opacity
    return (255 * colour).astype(np.uint8)


def fused_view(
    result: Result, hu: sitk.Image | None, plane: Plane, centre_mm: Point, width_mm: float, top_suv: float
) -> Image.Image:
    pixel_mm = width_mm / VIEW_PIXELS
    axes = np.column_stack([plane.rightwards, plane.downwards, np.cross(plane.rightwards, plane.downwards)])
    grid = sitk.Image([VIEW_PIXELS, VIEW_PIXELS, 1], sitk.sitkUInt8)
    grid.SetSpacing([pixel_mm] * 3)
    grid.SetDirection(axes.ravel().tolist())
    grid.SetOrigin((centre_mm - (plane.rightwards + plane.downwards) * (width_mm - pixel_mm) / 2).tolist())
    suv = resample_like(result.suv.image, grid)
    ct = None if hu is None else sitk.Resample(hu, grid, sitk.Transform(), sitk.sitkLinear, -1000)
    labels = resample_like(result.findings.labels, grid, sitk.sitkNearestNeighbor)
    canvas = _Canvas(
        Image.fromarray(fuse(to_array(suv)[0], None if ct is None else to_array(ct)[0], top_suv))
    )
    rounding = 0.4 * min(result.suv.image.GetSpacing()[:2]) / pixel_mm
    for roi, _ in result.lesions:
        canvas.outline(to_array(labels)[0] == roi.number, roi.colour, rounding)
    canvas.letters(plane.letters, "white")
    return canvas.finished()


def projection(suv: sitk.Image, plane: Plane, result: Result | None = None) -> Image.Image:
    """The maximum along the image axis nearest to the line of sight, with what was found and assessed."""
    directions = np.reshape(suv.GetDirection(), (3, 3))
    across, down = (int(np.argmax(np.abs(way @ directions))) for way in (plane.rightwards, plane.downwards))
    down = down if down != across else (across + 1) % 3
    sight = 3 - across - down
    signs = np.sign([plane.downwards @ directions[:, down], plane.rightwards @ directions[:, across]])
    size_mm = np.multiply(suv.GetSize(), suv.GetSpacing())[[across, down]]
    size = np.maximum(np.rint(size_mm * MIP_HEIGHT_PIXELS / max(size_mm[1], size_mm[0] / 2)), 1).astype(int)

    def upright(flat: np.ndarray, resample: Image.Resampling) -> Image.Image:
        flat = (flat if down > across else flat.T)[:: int(signs[0]) or 1, :: int(signs[1]) or 1]
        return Image.fromarray(np.ascontiguousarray(flat)).resize((size[0], size[1]), resample)

    def pixel_of(point_mm: Sequence[float]) -> np.ndarray:
        index = np.array(suv.TransformPhysicalPointToContinuousIndex(list(map(float, point_mm))))
        share = ((index + 0.5) / suv.GetSize())[[across, down]]
        return np.where(signs[::-1] < 0, 1 - share, share) * size

    shade = 255 * (1 - np.clip(to_array(suv).max(axis=2 - sight) / MIP_SUV, 0, 1))
    picture = upright(shade.astype(np.uint8), Image.Resampling.BICUBIC)
    # Only the air at the sides is cut away.
    body = np.flatnonzero(np.asarray(picture).min(axis=0) < 235)
    left, right = (max(body[0] - 40, 0), min(body[-1] + 40, size[0])) if len(body) else (0, size[0])
    canvas = _Canvas(picture.convert("RGB"))
    if result:
        for (roi, lesion), shadow in zip(result.lesions, _shadows(result, 2 - sight), strict=True):
            inside = np.asarray(upright(shadow, Image.Resampling.NEAREST)) > 0
            canvas.outline(inside, roi.colour, 0.4 * size[0] / suv.GetSize()[across])
            x, y = pixel_of(lesion.centre_mm)
            columns = np.flatnonzero(inside.any(axis=0))
            if len(columns):
                beside = columns[-1] + 15 if x > (left + right) / 2 else columns[0] - 15
                canvas.badge((beside, y), lesion.number, roi.colour)
        for candidate in result.findings.candidates:
            canvas.ring(pixel_of(candidate.centre_mm), CANDIDATE_COLOUR)
        if region := result.findings.region:
            canvas.dashed_box(pixel_of(region.lower_mm), pixel_of(region.upper_mm), REGION_COLOUR)
            edges = [pixel_of(corner)[0] for corner in (region.lower_mm, region.upper_mm)]
            left, right = max(min(left, min(edges) - 30), 0), min(max(right, max(edges) + 30), size[0])
    canvas = _Canvas(canvas.finished().crop((int(left), 0, int(right), size[1])))
    canvas.letters(plane.letters, "#555555")
    return canvas.finished()


def hottest_points_mm(result: Result) -> dict[int, Point]:
    """Each lesion's hottest voxel: unlike its centre, that is always inside it."""
    suv, labels = result.suv.image, result.findings.labels
    points = {}
    for number, box in label_boxes(labels).items():
        values = np.where(to_array(labels)[box] == number, to_array(suv)[box], -np.inf)
        hottest = np.argwhere(values == values.max())
        x, y, z = points_mm(suv, hottest[len(hottest) // 2] + [side.start for side in box]).tolist()
        points[number] = x, y, z
    return points


def _shadows(result: Result, axis: int) -> Iterator[np.ndarray]:
    numbers = to_array(result.findings.labels)
    for number, box in label_boxes(result.findings.labels).items():
        shadow = np.zeros(np.delete(numbers.shape, axis), np.uint8)
        shadow[box[:axis] + box[axis + 1 :]] = (numbers[box] == number).any(axis=axis)
        yield shadow


class _Canvas:
    """Marks on a picture, given in its pixels."""

    def __init__(self, picture: Image.Image) -> None:
        self.picture = picture
        self.marks = Image.new("RGBA", (picture.width * _OVERSAMPLING, picture.height * _OVERSAMPLING))
        self.pen = ImageDraw.Draw(self.marks)

    def line(self, points: np.ndarray, colour: str) -> None:
        path = (points * _OVERSAMPLING).ravel().tolist()
        self.pen.line(path, "#00000070", 4 * _OVERSAMPLING, "curve")
        self.pen.line(path, colour, 2 * _OVERSAMPLING, "curve")

    def outline(self, inside: np.ndarray, colour: str, rounding: float) -> None:
        for rows, columns in ndimage.find_objects(inside.view(np.uint8)):
            margin = int(3 * rounding) + 1
            smooth = ndimage.gaussian_filter(np.pad(inside[rows, columns], margin).astype(float), rounding)
            for line in contourpy.contour_generator(z=smooth).lines(0.45):
                points = shapely.get_coordinates(shapely.linestrings(line).simplify(0.15))
                self.line(np.add(points, (columns.start - margin + 0.5, rows.start - margin + 0.5)), colour)

    def ring(self, centre: np.ndarray, colour: str) -> None:
        angles = np.linspace(0, 2 * np.pi, 33)
        self.line(centre + 13 * np.column_stack([np.cos(angles), np.sin(angles)]), colour)

    def dashed_box(self, one: np.ndarray, other: np.ndarray, colour: str) -> None:
        (x0, y0), (x1, y1) = np.clip([one, other], 1, np.subtract(self.picture.size, 2))
        corners = np.array([(x0, y0), (x1, y0), (x1, y1), (x0, y1)])
        for start, end in zip(corners, np.roll(corners, 1, axis=0), strict=True):
            for dash in np.linspace(start, end, 2 * int(np.abs(end - start).max() / 14) + 2).reshape(
                -1, 2, 2
            ):
                self.line(dash, colour)

    def text(self, centre: Sequence[float], words: str, colour: str) -> None:
        x, y = np.multiply(centre, _OVERSAMPLING)
        self.pen.text((x, y), words, colour, font(16 * _OVERSAMPLING), "mm")

    def badge(self, centre: Sequence[float], number: int, colour: str) -> None:
        self.pen.circle(np.multiply(centre, _OVERSAMPLING).tolist(), 11 * _OVERSAMPLING, colour)
        self.text(centre, str(number), "black")

    def letters(self, letters: str, colour: str) -> None:
        for x, letter in zip((14, self.picture.width - 14), letters, strict=True):
            self.text((x, 18), letter, colour)

    def finished(self) -> Image.Image:
        marks = self.marks.reduce(_OVERSAMPLING)
        self.picture.paste(marks, mask=marks)
        return self.picture
