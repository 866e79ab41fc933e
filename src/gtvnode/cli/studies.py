"""`process`, `suv` and `measure`: the node's own steps, on a folder."""

import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gtvnode.cli.models import OptionalConfig, resolve_model
from gtvnode.cli.options import DEFAULT_CONFIG, AsJson
from gtvnode.cli.output import print_json, print_table

if TYPE_CHECKING:
    from gtvnode.config.outputs import OutputSettings
    from gtvnode.engine.findings import Lesion
    from gtvnode.engine.flags import Flag

app = typer.Typer()

OUTPUTS = ("rtstruct.dcm", "seg.dcm", "sr.dcm", "labels.nii.gz", "result.json", "report.html")

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A folder of DICOM files, searched recursively.")]
WantedSeries = Annotated[
    str | None, typer.Option("--series", metavar="NUMBER_OR_UID", help="Which PET, where there are several.")
]
RoiPatterns = Annotated[
    list[str] | None,
    typer.Option(
        "--roi", metavar="PATTERN", help="Only the mask's regions of this name, such as 'GTV*'. Repeatable."
    ),
]


@app.command()
def process(
    folder: Folder,
    out: Annotated[Path, typer.Option(metavar="DIR", file_okay=False, help="Where to write the results.")],
    mask: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A NIfTI label map, SEG or RTSTRUCT in the network's place."),
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME_OR_DIR", help="Not the active model but this one.")
    ] = None,
    series: WantedSeries = None,
    roi: RoiPatterns = None,
    config: OptionalConfig = None,
) -> None:
    """Outline and measure one study: RTSTRUCT, SEG, SR, label map, JSON and report."""
    if mask and model:
        raise typer.BadParameter("--mask replaces the network, so it cannot go with --model")
    if roi and not mask:
        raise typer.BadParameter("--roi chooses regions of a mask, so it needs --mask")
    if mask and mask.resolve() in [(out / name).resolve() for name in OUTPUTS]:
        raise typer.BadParameter("the results would overwrite the mask; choose another --out")

    from gtvnode import pipeline
    from gtvnode.dicom_files.selection import open_study

    settings = _output_settings(config)
    study = open_study(folder, series)
    if mask:
        analysis = pipeline.analyse_mask(study, mask, roi or ())
    else:
        model_folder = resolve_model(model, config)
        # Before torch is loaded, so that a refusal comes at once.
        converted = pipeline.read_fdg_suv(study.pet)

        from gtvnode.engine.segmenter import Segmenter

        analysis = pipeline.segment(study.pet, converted, Segmenter(model_folder), study.ct)
    result = pipeline.conclude(analysis, study.ct, settings, passed_over=study.passed_over)

    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out, prefix=".") as unfinished:
        pipeline.write_objects(result, Path(unfinished))
        pipeline.write_report(result, Path(unfinished))
        for name in OUTPUTS:  # an earlier run's contours must not stay beside a result that has none
            (out / name).unlink(missing_ok=True)
        for path in Path(unfinished).iterdir():
            path.replace(out / path.name)

    for reason in result.passed_over:
        print(f"Passed over {reason}")
    _print_lesions([(one.name, lesion) for one, lesion in result.lesions])
    _print_flags(result.all_flags)
    print(result.notice)
    print(f"Report: {out / 'report.html'}")


@app.command()
def suv(
    folder: Folder,
    out: Annotated[Path, typer.Option(metavar="FILE.nii.gz", dir_okay=False, help="The image to write.")],
    series: WantedSeries = None,
) -> None:
    """Convert a PET series to body-weight SUV, and say how."""
    if not out.name.endswith((".nii", ".nii.gz")):
        raise typer.BadParameter("the name must end in .nii or .nii.gz", param_hint="--out")

    import SimpleITK as sitk

    from gtvnode.dicom_files.selection import open_study
    from gtvnode.dicom_files.suv import read_suv
    from gtvnode.engine.files import replacing

    converted = read_suv(open_study(folder, series).pet)
    with replacing(out) as unfinished:
        unfinished.touch()  # where the folder is not writable, a plain OSError in place of ITK's
        sitk.WriteImage(converted.image, unfinished)
    print_table(*converted.derivation.as_rows())
    _print_flags(converted.flags)


@app.command()
def measure(
    image: Annotated[Path, typer.Argument(metavar="IMAGE", help="A folder of PET DICOM, or a NIfTI in SUV.")],
    mask: Annotated[Path, typer.Argument(metavar="MASK", help="A NIfTI label map, a SEG or an RTSTRUCT.")],
    as_json: AsJson = False,
    series: WantedSeries = None,
    roi: RoiPatterns = None,
) -> None:
    """Measure each region of a mask."""
    from gtvnode.dicom_files import measuring
    from gtvnode.dicom_files.result import flags_json, lesion_json, totals

    measured = measuring.measure(image, mask, roi or (), series)
    if as_json:
        print_json(
            {
                "flags": flags_json(measured.flags),
                "lesions": [lesion_json(lesion, name) for name, lesion in measured.lesions],
                "totals": totals(lesion for _, lesion in measured.lesions),
            }
        )
    else:
        _print_lesions(measured.lesions)
        _print_flags([*measured.flags, *(flag for _, lesion in measured.lesions for flag in lesion.flags)])


def _output_settings(config: Path | None) -> "OutputSettings":
    from gtvnode.config.outputs import OutputSettings
    from gtvnode.config.settings import load_settings

    return (
        load_settings(config or DEFAULT_CONFIG).outputs
        if config or DEFAULT_CONFIG.exists()
        else OutputSettings()
    )


def _print_lesions(lesions: Sequence[tuple[str, "Lesion"]]) -> None:
    if not lesions:
        print("No lesion.")
        return
    shown = {
        "Volume (ml)": "mtv_ml",
        "SUVmax": "suv_max",
        "SUVpeak": "suv_peak",
        "SUVmean": "suv_mean",
        "TLG (g)": "tlg_g",
    }
    rows = [
        (lesion.number, name, lesion.side, *(f"{lesion.features[key]:.2f}" for key in shown.values()))
        for name, lesion in lesions
    ]
    print_table(("No.", "Name", "Side", *shown), *rows)


def _print_flags(flags: Iterable["Flag"]) -> None:
    for flag in flags:
        print(f"Flag {flag.code}: {flag.message}")
