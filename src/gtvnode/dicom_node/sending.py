"""Stores files at a destination, by C-STORE or STOW-RS."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pydicom
from pydicom.uid import UID, ExplicitVRLittleEndian
from pynetdicom import Association, build_context

from gtvnode.config.peers import Destination, Source
from gtvnode.config.settings import Settings
from gtvnode.dicom_files.decoder import decode_frames
from gtvnode.dicom_files.elements import open_dicom
from gtvnode.dicom_node import stow
from gtvnode.dicom_node.calling import NotStored, NotWanted, Unreachable, address_of, associated, judge_status
from gtvnode.dicom_node.negotiation import PLAIN_SYNTAXES, VERIFICATION

StoreFile = Callable[[Path], str]
"""Returns the destination's warning, if any. Raises NotStored or Unreachable."""


@contextmanager
def open_channel(settings: Settings, destination: Destination, files: Sequence[Path]) -> Iterator[StoreFile]:
    """`files` are all that may be sent, because an association must name their kinds at the start."""
    if destination.url:
        with stow.web_client(settings, destination) as client:
            yield partial(stow.store, client)
        return
    kinds = {(file.sop_class_uid, UID(file.transfer_syntax_uid)) for file in map(open_dicom, files)}
    contexts = [build_context(sop_class, syntax) for sop_class, syntax in kinds if syntax.is_compressed]
    contexts += [build_context(sop_class, list(PLAIN_SYNTAXES)) for sop_class in dict(kinds)]
    with associated(settings, destination, contexts) as association:
        yield partial(_c_store, association)


def send_files(settings: Settings, destination: Destination, files: Sequence[Path]) -> None:
    with open_channel(settings, destination, files) as store_file:
        for file in files:
            store_file(file)


def check_peer(settings: Settings, peer: Source | Destination) -> None:
    """Raises Unreachable unless the peer answers and knows this node."""
    if isinstance(peer, Destination) and peer.url:
        with stow.web_client(settings, peer) as client:
            stow.check(client)
        return
    with associated(settings, peer, [build_context(VERIFICATION)]) as association:
        if association.is_established and association.send_c_echo().get("Status") != 0:
            raise Unreachable(f"{address_of(peer)} did not answer C-ECHO with success")


def _c_store(association: Association, file: Path) -> str:
    dataset = pydicom.dcmread(file)
    syntax = dataset.file_meta.TransferSyntaxUID
    accepted = [
        c.transfer_syntax[0]
        for c in association.accepted_contexts
        if c.abstract_syntax == dataset.SOPClassUID
    ]
    if syntax not in accepted and not set(accepted) & set(PLAIN_SYNTAXES):
        raise NotWanted(f"it does not accept {dataset.SOPClassUID.name}")
    if syntax.is_compressed and syntax not in accepted:
        _decompress(dataset, file)
    if not association.is_established:
        raise NotStored("it ended the association")
    status = association.send_c_store(dataset).get("Status")
    if status is None:
        raise NotStored("it hung up or did not answer")
    return judge_status(status)


def _decompress(dataset: pydicom.Dataset, file: Path) -> None:
    frames = decode_frames(
        [(file, dataset.file_meta.TransferSyntaxUID, int(dataset.get("NumberOfFrames") or 1))]
    )
    dataset.add_new("PixelData", "OW", b"".join(frame.tobytes() for frame in frames))
    dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
