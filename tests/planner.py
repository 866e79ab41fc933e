"""A planning system for tests. It knows only pydicom and polygons, so its answers owe nothing to gtvnode."""

from collections import defaultdict

import numpy as np
import pydicom
import shapely
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset
from shapely import affinity


def read_rois(path):
    """Each ROI by name, as a polygon for each z."""
    structure_set = pydicom.dcmread(path)
    names = {roi.ROINumber: roi.ROIName for roi in structure_set.StructureSetROISequence}
    rois = {}
    for roi in structure_set.ROIContourSequence:
        slices = rois[names[roi.ReferencedROINumber]] = defaultdict(shapely.Polygon)
        for contour in roi.get("ContourSequence", ()):
            points = np.reshape(contour.ContourData, (-1, 3)).astype(float)
            slices[round(points[0, 2], 3)] |= shapely.Polygon(points[:, :2]).buffer(0)
    return {name: dict(slices) for name, slices in rois.items()}


def grown(roi, mm):
    return {z: bigger for z, polygon in roi.items() if not (bigger := polygon.buffer(mm)).is_empty}


def shifted(roi, x=0, y=0):
    return {z: affinity.translate(polygon, x, y) for z, polygon in roi.items()}


def joined(*rois):
    return {z: shapely.union_all([roi[z] for roi in rois if z in roi]) for z in set().union(*rois)}


def area(roi):
    return sum(polygon.area for polygon in roi.values())


def polygon_dice(one, other):
    return 2 * sum((one[z] & other[z]).area for z in one.keys() & other.keys()) / (area(one) + area(other))


def write_structure_set(path, ours, rois, approval="APPROVED", to_frame=None, typed_gtv=(), **attributes):
    """`rois` are (name, polygons) pairs. `to_frame` moves them from the PET's coordinates to another CT's."""
    drawn = _new_object(ours, uid.RTStructureSetStorage, "RTSTRUCT")
    drawn.StructureSetLabel, drawn.ApprovalStatus = "PLAN", approval
    drawn.update(attributes)
    drawn.StructureSetROISequence, drawn.ROIContourSequence = [], []
    for number, (name, roi) in enumerate(rois, 10):
        contours = [
            _item(
                ContourGeometricType="CLOSED_PLANAR",
                NumberOfContourPoints=len(ring.coords) - 1,
                ContourData=_points(ring, z, np.eye(4) if to_frame is None else to_frame),
            )
            for z, polygons in roi.items()
            for polygon in shapely.get_parts(polygons)
            for ring in shapely.get_rings(polygon)
        ]
        frame = drawn.FrameOfReferenceUID
        identity = _item(ROINumber=number, ROIName=name, ReferencedFrameOfReferenceUID=frame)
        drawn.StructureSetROISequence.append(identity)
        drawn.ROIContourSequence.append(_item(ReferencedROINumber=number, ContourSequence=contours))
    drawn.RTROIObservationsSequence = [
        _item(
            ReferencedROINumber=roi.ROINumber, RTROIInterpretedType="GTV" if roi.ROIName in typed_gtv else ""
        )
        for roi in drawn.StructureSetROISequence
    ]
    drawn.save_as(path, enforce_file_format=True)
    return path


def write_registration(path, ours, frame_uid, to_frame, **attributes):
    """As planning systems write it: the planning CT is fixed, and the matrix moves the PET onto it."""
    registration = _new_object(ours, uid.SpatialRegistrationStorage, "REG")
    moves = {frame_uid: np.eye(4), registration.FrameOfReferenceUID: to_frame}
    registration.update({"FrameOfReferenceUID": frame_uid, **attributes})
    registration.RegistrationSequence = []
    for frame, matrix in moves.items():
        step = _item(
            FrameOfReferenceTransformationMatrixType="RIGID",
            FrameOfReferenceTransformationMatrix=[f"{value:.8f}" for value in matrix.ravel()],
        )
        item = _item(FrameOfReferenceUID=frame, MatrixRegistrationSequence=[_item(MatrixSequence=[step])])
        registration.RegistrationSequence.append(item)
    registration.save_as(path, enforce_file_format=True)
    return path


def _new_object(ours, sop_class_uid, modality):
    source = pydicom.dcmread(ours)
    copied = (
        "SpecificCharacterSet",
        "PatientID",
        "PatientName",
        "StudyInstanceUID",
        "StudyDate",
        "FrameOfReferenceUID",
    )
    made = _item(**{keyword: source.get(keyword) for keyword in copied}, Modality=modality)
    made.SOPClassUID = sop_class_uid
    made.SOPInstanceUID, made.SeriesInstanceUID = uid.generate_uid(), uid.generate_uid()
    made.file_meta = FileMetaDataset()
    made.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    return made


def _item(**attributes):
    item = Dataset()
    item.update(attributes)
    return item


def _points(ring, z, matrix):
    flat = np.array(ring.coords[:-1])
    points = np.column_stack([flat, np.full(len(flat), z), np.ones(len(flat))]) @ matrix.T
    return [f"{value:.3f}" for value in points[:, :3].ravel()]
