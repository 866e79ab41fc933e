"""Who is let in, and which presentation contexts they get."""

import ipaddress
import socket
from dataclasses import dataclass
from functools import lru_cache

from pydicom.uid import UID, ExplicitVRLittleEndian, ImplicitVRLittleEndian
from pynetdicom import pdu_primitives as primitives
from pynetdicom.pdu import A_ASSOCIATE_AC, A_ASSOCIATE_RJ, A_ASSOCIATE_RQ
from pynetdicom.presentation import PresentationContext, negotiate_as_acceptor

from gtvnode import __version__
from gtvnode.config.settings import Settings
from gtvnode.dicom_files.encoding import IMPLEMENTATION_UID
from gtvnode.dicom_files.header import CT_CLASSES, PET_CLASSES, TRANSFER_SYNTAXES
from gtvnode.dicom_node.connection import Broken

VERIFICATION = "1.2.840.10008.1.1"
STORAGE_COMMITMENT = "1.2.840.10008.1.20.1"
IMAGE_CLASSES = frozenset((*PET_CLASSES, *CT_CLASSES))
PLANNING_CLASSES = frozenset(
    ("1.2.840.10008.5.1.4.1.1.481.3", "1.2.840.10008.5.1.4.1.1.66.1")
)  # RTSTRUCT, REG
PLAIN_SYNTAXES = (ExplicitVRLittleEndian, ImplicitVRLittleEndian)
IMPLEMENTATION_NAME = f"GTVNODE {__version__}"

# Result, source and reason of A-ASSOCIATE-RJ (PS3.8 9.3.4)
UNKNOWN_CALLER, WRONG_CALLED_TITLE, TOO_MANY = (1, 1, 3), (1, 1, 7), (2, 3, 2)


class Rejected(Exception):
    def __init__(self, codes: tuple[int, int, int], cause: str) -> None:
        super().__init__(cause)
        answer = A_ASSOCIATE_RJ()
        answer.result, answer.source, answer.reason_diagnostic = codes
        self.pdu = answer.encode()


@dataclass(frozen=True)
class Context:
    sop_class_uid: str
    transfer_syntax_uid: UID


@dataclass(frozen=True)
class Agreement:
    caller: str
    commits_for: list[str]  # the destinations whose storage commitment this caller may report
    contexts: dict[int, Context]
    peer_max_pdu: int
    pdu: bytes


def negotiate(settings: Settings, request_pdu: bytes, address: str) -> Agreement:
    request = _decode(request_pdu)
    caller, called = request.calling_ae_title.strip(), request.called_ae_title.strip()
    source = settings.source(caller)
    may_store = source is not None and _is_at(source.host, address)
    commits_for = [
        d.name
        for d in settings.destinations
        if d.commitment and d.ae_title == caller and _is_at(d.host, address)
    ]
    if not (may_store or commits_for):
        cause = "may not send from this address" if source else "is not among the sources"
        raise Rejected(UNKNOWN_CALLER, f"{caller} {cause}")
    if called != settings.listener.ae_title:
        raise Rejected(WRONG_CALLED_TITLE, f"{caller} called {called}, not {settings.listener.ae_title}")
    contexts, pdu = _answer(request_pdu, may_store, bool(commits_for))
    return Agreement(caller, commits_for, contexts, request.maximum_length_received or 0, pdu)


def _is_at(host: str | None, address: str) -> bool:
    if host is None:
        return True
    try:
        networks = [ipaddress.ip_network(host, strict=False)]
    except ValueError:
        try:
            networks = [ipaddress.ip_network(found[4][0]) for found in socket.getaddrinfo(host, None)]
        except OSError:
            return False
    return any(ipaddress.ip_address(address) in network for network in networks)


# A sender repeats the same request, some for every image, and 128 contexts take longer than ten images.
@lru_cache(maxsize=16)
def _decode(request_pdu: bytes) -> primitives.A_ASSOCIATE:
    try:
        pdu = A_ASSOCIATE_RQ()
        pdu.decode(request_pdu)
        return pdu.to_primitive()
    except Exception:  # pynetdicom raises whatever the damage leads to
        raise Broken("it sent a damaged association request") from None


@lru_cache(maxsize=16)
def _answer(request_pdu: bytes, may_store: bool, may_commit: bool) -> tuple[dict[int, Context], bytes]:
    request = _decode(request_pdu)
    proposed = request.presentation_context_definition_list
    supported: dict[UID, PresentationContext] = {}
    for one in proposed:
        sop_class = UID(one.abstract_syntax or "")
        if syntaxes := _syntaxes(sop_class, one.transfer_syntax, may_store, may_commit):
            context = supported.setdefault(sop_class, PresentationContext())
            context.abstract_syntax = sop_class
            context.transfer_syntax = [*context.transfer_syntax, *syntaxes]
            if sop_class == STORAGE_COMMITMENT:  # whoever reports a commitment calls as its provider
                context.scu_role, context.scp_role = False, True
    roles = {
        item.sop_class_uid: (item.scu_role, item.scp_role)
        for item in request.user_information
        if isinstance(item, primitives.SCP_SCU_RoleSelectionNegotiation) and item.sop_class_uid
    }
    roles.setdefault(UID(STORAGE_COMMITMENT), (False, True))  # some providers leave it unsaid
    results, agreed_roles = negotiate_as_acceptor(proposed, list(supported.values()), roles)

    answer = primitives.A_ASSOCIATE()
    answer.application_context_name = UID("1.2.840.10008.3.1.1.1")
    answer.calling_ae_title, answer.called_ae_title = request.calling_ae_title, request.called_ae_title
    answer.result, answer.result_source = 0, 1
    answer.presentation_context_definition_results_list = results
    answer.maximum_length_received = 0
    answer.implementation_class_uid = UID(IMPLEMENTATION_UID)
    version = primitives.ImplementationVersionNameNotification()
    version.implementation_version_name = IMPLEMENTATION_NAME
    answer.user_information = [*answer.user_information, *agreed_roles, version]
    accepted = {
        one.context_id: Context(str(one.abstract_syntax), one.transfer_syntax[0])
        for one in results
        if one.result == 0 and one.context_id
    }
    return accepted, A_ASSOCIATE_AC(answer).encode()


def _syntaxes(sop_class: UID, proposed: list[UID], may_store: bool, may_commit: bool) -> tuple[UID, ...]:
    if sop_class == VERIFICATION or (sop_class == STORAGE_COMMITMENT and may_commit):
        return PLAIN_SYNTAXES
    if not may_store or not _is_storage(sop_class):
        return ()
    if sop_class in IMAGE_CLASSES:
        return TRANSFER_SYNTAXES
    # Everything else in a study is taken and dropped, in any syntax, so that the transfer succeeds.
    return PLAIN_SYNTAXES if sop_class in PLANNING_CLASSES else tuple(proposed)


def _is_storage(sop_class: UID) -> bool:
    is_unknown = sop_class.name == sop_class  # private, or newer than the dictionary
    return is_unknown or ("Storage" in sop_class.name and "Commitment" not in sop_class.name)
