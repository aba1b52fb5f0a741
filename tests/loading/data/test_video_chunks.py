import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.loading.data.bdd_video.clips import cut_chunks


def test_chunks_begin_at_keyframes():
    keys = np.arange(0, 180, 30)
    bounds, _ = cut_chunks(np.array([0, 45]), keys * 0, keys, step=4, longest=64)
    assert bounds.tolist() == [0, 15, 30, 45]


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(4, 700), st.integers(1, 300)), min_size=1, max_size=6),
    st.integers(1, 90),
    st.integers(1, 64),
)
def test_chunks_are_capped_cover_every_clip_and_stay_in_one_file(files, step, longest):
    first_clips = np.cumsum([0] + [(frames - 4) // step + 1 for frames, _ in files])
    keys = [(f, key) for f, (frames, gop) in enumerate(files) for key in range(0, frames, gop)]
    bounds, sources = cut_chunks(first_clips, *np.array(keys).T, step, longest)
    assert (bounds[0], bounds[-1]) == (0, first_clips[-1])
    assert 1 <= np.diff(bounds).min() <= np.diff(bounds).max() <= longest
    assert (first_clips[sources] <= bounds[:-1]).all()
    assert (bounds[1:] <= first_clips[sources + 1]).all()
