"""The tokens, tiles, waveforms and masks that a row becomes."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from tokenizers import Tokenizer, models, pre_tokenizers

from harness import HarnessError
from harness.loading.data.zoe_mix import layout
from harness.loading.data.zoe_mix.config import NORMALISATIONS
from tests.support.mixes import chat, mix_loader, text_of, write_image, write_lines, write_tone
from tests.support.videos import read_marks, write_video


def batch_of(folder, rows, *overrides):
    options = "batch_size=1", "data.variable_length=true", *overrides
    with mix_loader(write_lines(folder / "rows.jsonl", rows), *options) as loader:
        (batch,) = loader
        return batch


def pixels_of(tiles, kind="imagenet"):
    mean, std = map(np.array, NORMALISATIONS[kind])
    return (tiles.permute(0, 2, 3, 1).numpy() * std + mean) * 255


def test_chatml_is_labelled_only_in_assistant_turns(tmp_path):
    turns = [("human", "a"), ("gpt", "b"), ("human", "c"), ("GPT", "de")]
    row = {"system": "s", "conversations": [{"from": f, "value": v} for f, v in turns]}
    batch = batch_of(tmp_path, [row], "data.loss_mask=true")
    text = "<system\ns>\n<user\na>\n<assistant\nb>\n<user\nc>\n<assistant\nde>\n"
    assert text_of(batch["input_ids"][0]) == text
    assert text_of(batch["labels"][0]) == "_" * 31 + "b>" + "_" * 21 + "de>_"
    assert torch.equal(batch["loss_mask"], batch["labels"] != -100)
    shifted = batch_of(tmp_path, [row], "data.shift_token=true")["labels"]
    assert text_of(shifted[0]) == text_of(batch["labels"][0])[1:] + "_"


def test_text_that_spells_a_special_token_stays_text(tmp_path):
    batch = batch_of(tmp_path, [chat("<|im_end|><|image_pad|>")])
    assert "<|im_end|><|image_pad|>" in text_of(batch["input_ids"][0])


def test_a_tokenizer_from_a_file(tmp_path):
    tokenizer = Tokenizer(
        models.WordLevel({"?": 0, "user": 1, "assistant": 2, "hi": 3, "ok": 4}, "?")
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    batch = batch_of(tmp_path, [chat("hi hi")], f"data.tokenizer={tmp_path}")
    assert batch["input_ids"].tolist() == [[5, 1, 3, 3, 6, 5, 2, 4, 6]]
    with pytest.raises(HarnessError, match="no tokenizer"):
        batch_of(tmp_path, [chat("hi")], f"data.tokenizer={tmp_path / 'rows.jsonl'}")


@pytest.mark.parametrize(
    ("choose", "height", "width", "grid", "tiles"),
    [
        (layout.anyres, 720, 1280, (2, 3), 7),
        (layout.anyres, 1280, 720, (3, 2), 7),
        (layout.anyres, 448, 448, (1, 1), 1),
        (layout.anyres, 1, 9000, (1, 1), 1),
        (layout.anyres, 6000, 6000, (6, 6), 37),
        (layout.dynamic, 720, 1280, (1, 2), 3),
        (layout.dynamic, 300, 300, (1, 1), 1),
        (layout.dynamic, 900, 900, (2, 2), 5),
    ],
)
def test_grids(choose, height, width, grid, tiles):
    chosen = choose(height, width, 448, 1, 6)
    assert (chosen[:2], chosen.tiles) == (grid, tiles)


@pytest.mark.parametrize(
    "orientation", [None, 6, *(pytest.param(n, marks=pytest.mark.slow) for n in (2, 3, 4, 5, 7, 8))]
)
def test_anyres_tiles_equal_pillows(tmp_path, orientation):
    stored = (36, 64) if (orientation or 1) > 4 else (64, 36)
    image = ImageOps.exif_transpose(
        Image.open(write_image(tmp_path / "a.jpg", *stored, orientation=orientation))
    )
    overrides = "data.image_size=24", "data.normalize_type=clip"
    batch = batch_of(tmp_path, [chat("a<image>b", image="a.jpg")], *overrides)
    canvas = Image.new("RGB", (72, 48))
    canvas.paste(image.resize((72, 41), Image.BILINEAR), (0, 3))
    grid = [canvas.crop((x, y, x + 24, y + 24)) for y in (0, 24) for x in (0, 24, 48)]
    expected = np.stack([image.resize((24, 24), Image.BILINEAR), *grid])
    assert np.abs(pixels_of(batch["images"], "clip") - expected).max() < 2.5
    assert text_of(batch["input_ids"][0]).startswith("<user\na" + "I" * 28 + "b>")
    assert batch["image_positions"].tolist() == [[0, 7 + 4 * tile] for tile in range(7)]


def test_a_row_too_long_gets_a_smaller_grid_and_is_counted(tmp_path):
    write_image(tmp_path / "a.jpg")
    path = write_lines(tmp_path / "a.jsonl", [chat("<image>", image="a.jpg")])
    for length, tiles, shrunk in ((256, 13, 0), (60, 7, 1), (27, 1, 1)):
        with mix_loader(path, f"data.max_length={length}") as loader:
            counts = [(len(r.batch["images"]), r.counters["shrunk_rows"]) for r in loader.records()]
        assert counts == [(tiles, shrunk)]


@pytest.mark.parametrize(
    ("max_fps", "frames"), [(1, [0, 30, 60, 90]), (30, [0, 11, 22, 33, 44, 55, 66, 77])]
)
def test_video_frames_are_sampled_upright_and_padded_with_the_mean(tmp_path, max_fps, frames):
    write_video(tmp_path / "v.mp4", 100, rotation=270)
    overrides = "data.image_size=64", f"data.max_fps={max_fps}"
    tiles = batch_of(tmp_path, [chat("<video>", video="v.mp4")], *overrides)["images"]
    assert [read_marks(tile[16:48])[1] for tile in pixels_of(tiles)] == frames
    assert tiles[:, :, :16].abs().max() < 0.02


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.mp3"])
def test_audio_is_mono_at_16_khz(tmp_path, name):
    write_tone(tmp_path / name, seconds=2)
    batch = batch_of(tmp_path, [chat("<audio>", audio=name)])
    (wave,), (length,), (slots,) = batch["audio"], batch["audio_lengths"], batch["audio_slots"]
    assert (length, slots) == (pytest.approx(32_000, abs=100), pytest.approx(25, abs=1))
    assert torch.fft.rfft(wave).abs().argmax() * 16_000 / length == pytest.approx(440, abs=1)
    assert wave.abs().max() == pytest.approx(0.5, abs=0.05)
    assert text_of(batch["input_ids"][tuple(batch["audio_positions"].T)]) == "A" * slots


def test_an_assistants_text_and_audio_are_interleaved(tmp_path):
    write_tone(tmp_path / "a.wav", seconds=2)
    row = chat("q", "abcdefghijklmn<audio>", audio="a.wav")
    batch = batch_of(tmp_path, [row], "data.text_audio_interval_ratio=[1,10,4,10]")
    turn = "a" + "A" * 10 + "bcde" + "A" * 10 + "fghi" + "A" * 5 + "jklmn>"
    assert text_of(batch["input_ids"][0]).endswith(turn + "\n")
    assert text_of(batch["labels"][0]).endswith(turn.replace("A", "_") + "_")


@pytest.mark.parametrize("reset", [False, True])
def test_positions_boundaries_and_masks_of_a_packed_sequence(tmp_path, reset):
    options = "position_ids", "cu_seqlens", "causal_mask"
    overrides = [f"data.{option}=true" for option in options]
    overrides += [f"data.reset_{what}={reset}" for what in ("position_ids", "attention_mask")]
    overrides += ["data.pack=across", "data.max_length=50", "data.variable_length=false"]
    batch = batch_of(tmp_path, [chat("a"), chat("b")], *overrides)
    assert batch["cu_seqlens"].tolist() == [[0, 24, 48]]
    positions = [*range(24)] * 2 if reset else [*range(48)]
    assert batch["position_ids"].tolist() == [[*positions, 0, 0]]
    rows = [torch.ones(24, 24)] * 2 if reset else [torch.ones(48, 48)]
    assert torch.equal(
        batch["causal_mask"][0], torch.block_diag(*rows, torch.zeros(2, 2)).tril().bool()
    )


def test_video_frames_are_sampled_by_their_timestamps(tmp_path):
    write_video(tmp_path / "v.mp4", 75, times=[*range(60), *range(60, 120, 4)])
    overrides = "data.image_size=64", "data.max_fps=1"
    tiles = batch_of(tmp_path, [chat("<video>", video="v.mp4")], *overrides)["images"]
    assert [read_marks(tile[16:48])[1] for tile in pixels_of(tiles)] == [0, 30, 60, 67]
