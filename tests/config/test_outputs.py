import pytest
from pydantic import ValidationError

from gtvnode.config.outputs import OutputSettings


def test_the_defaults_keep_their_own_rules():
    assert OutputSettings(**OutputSettings().model_dump()) == OutputSettings()


@pytest.mark.parametrize(
    "wrong",
    [
        {"lesion_name": "GTV"},
        {"lesion_name": "GTV{n}_FAR_TOO_LONG"},
        {"node_name": "GTV{n}{n.real}"},
        {"union_name": "GTV\\all"},
        {"colours": []},
        {"union_colour": "red"},
    ],
)
def test_a_name_or_colour_that_a_planning_system_would_not_take_is_an_error(wrong):
    with pytest.raises(ValidationError, match=next(iter(wrong))):
        OutputSettings(**wrong)
