"""A damaged state of any format is refused by name, before anything changes."""

import pytest
import torch
from damage import FORMATS, damages, is_harmless, places, replaced, saved
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same_state


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=150)
@given(st.data())
def test_damage_is_refused_by_name_and_changes_nothing(name, drawn):
    state, load, show = saved(name)
    path, item = drawn.draw(st.sampled_from(list(places(state))))
    how = drawn.draw(st.sampled_from([h for h in damages(item) if not is_harmless(path, item, h)]))
    before = show()
    with pytest.raises(ValueError) as caught:  # noqa: PT011, since the message is checked below
        load(replaced(state, path, damages(item)[how]))
    assert_same_state(show(), before)
    *_, key = (key for key in path if isinstance(key, str))
    # A name that is wrong, or a kernel that is short, shows in what it leads to.
    is_indirect = (how == "text" and key in ("params", "weight", "bias")) or key == "kernel"
    assert is_indirect or key in str(caught.value)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("state", [None, {}, [], "state.pt", torch.ones(2)])
def test_what_is_no_state_at_all(name, state):
    with pytest.raises(ValueError, match="the state"):
        saved(name)[1](state)
