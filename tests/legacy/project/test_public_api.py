import difflib

from tests import public_api


def test_names_and_signatures_match_the_committed_list():
    committed = public_api.LISTING.read_text(encoding="utf-8").splitlines()
    changes = list(
        difflib.unified_diff(committed, public_api.describe(), "committed", "now", n=0, lineterm="")
    )
    advice = (
        "A removed or changed line can break users' programs. "
        "To accept it, run `python -m tests.public_api`."
    )
    assert not changes, "\n".join([advice, *changes])
