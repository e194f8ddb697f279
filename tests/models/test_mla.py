"""Which form of latent attention the lane takes, and DeepSeek's checkpoints."""

from pathlib import Path

import numpy as np
import pytest
from gguf import GGUFWriter
from safetensors.numpy import load_file, save_file

from shims import ClassId, Knobs, LaneShim, Latent, ReferenceShim, Rows, load, plan
from shims.runtime.machine import l2_bytes
from shims.tools.check import check
from tests.models.test_architectures import restate, saved
from tests.models.test_llama import assert_agrees
from tests.support.checkpoints import write_gguf

V3 = Path(__file__).parents[1] / "data" / "deepseek_v3.json"
WIDE = Rows(2, 40)


class NoRoom(LaneShim):
    def latent_launches(self, latent):
        return None


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepseek")
    saved(folder, "deepseek_v3")
    return load(folder, weights="q8_0")


def test_a_wide_chunk_is_expanded(model):
    made = plan(model.graph(WIDE, 47), LaneShim())
    assert ClassId.LATENT_ATTENTION not in {op.cls for op in made.graph.ops}
    assert all(name in made.explain() for name in ("expand_keys[q8_0]", "expand_values[q8_0]", "attend_expanded"))


@pytest.mark.parametrize(
    ("lane", "rows", "why"),
    [
        (LaneShim(), 1, "refused up to 4 rows"),
        (LaneShim(batch=True), WIDE, "refused the rows of a batch"),
        (LaneShim(Knobs(activations="dequant")), WIDE, "refused activations are not quantized"),
        (NoRoom(), WIDE, "refused latent_launches() answered None"),
        (LaneShim(held=["latent_expanded"]), WIDE, "held"),
    ],
)
def test_otherwise_it_is_absorbed_and_the_plan_says_why(model, lane, rows, why):
    made = plan(model.graph(rows, 47), lane)
    assert [op.cls for op in made.graph.ops].count(ClassId.LATENT_ATTENTION) == 2
    reasons = [f"{d.outcome} {d.reason}" for d in made.decisions if d.subject == "latent_expanded"]
    assert len(reasons) == 2 and all(reason.startswith(why) for reason in reasons)


def test_a_head_must_fit_the_second_level_cache():
    def launches(rank):
        return LaneShim().latent_launches(Latent(256, 2048, 128, 128, 64, rank, 128, "q8_0", "q8_0"))

    assert len(launches(32)) == 3 and launches(l2_bytes()) is None


def test_the_size_of_that_cache(tmp_path):
    assert l2_bytes(tmp_path) == 512 << 10
    for level, size in (1, "48K"), (2, "1280K"):
        (cache := tmp_path / f"sys/devices/system/cpu/cpu0/cache/index{level}").mkdir(parents=True)
        (cache / "level").write_text(f"{level}\n")
        (cache / "size").write_text(f"{size}\n")
    assert l2_bytes(tmp_path) == 1280 << 10


def test_absorbed_wide_chunks_are_within_the_contract(model):
    report = check(model, LaneShim(held=["latent_expanded"]), tokens=40, context=47)
    assert report.ok, report


def test_a_row_of_a_batch_is_the_same_alone(model):
    def run(rows, slots):
        made = plan(model.graph(rows, 70, all_logits=True, slots=150), LaneShim(batch=True))
        for history in np.arange(64), np.arange(64) + 70:
            for piece in history.reshape(-1, len(slots)):
                made.run({"tokens": piece + 3, "positions": piece % 70, "slots": piece})
        return made.run({"tokens": slots, "positions": slots % 70, "slots": slots})["logits"]

    np.testing.assert_array_equal(run(1, np.array([64]))[0], run(Rows(2, 8), np.array([134, 64]))[1])


def test_the_layer_that_guesses_ahead_is_left_out(tmp_path):
    oracle, file = saved(tmp_path, "deepseek_v3"), tmp_path / "model.safetensors"
    save_file(load_file(file) | {"model.layers.2.enorm.weight": np.ones(64, np.float32)}, file)
    restate(tmp_path, num_nextn_predict_layers=1)
    assert_agrees(load(tmp_path).decoder(ReferenceShim(), context=47), oracle)


def test_an_older_gguf_file_has_one_weight_for_keys_and_values(tmp_path, monkeypatch):
    def whole(writer, name, rows, kind, config):
        writer.add_tensor(name, rows, raw_dtype=kind)

    monkeypatch.setattr("benchmarks.make_gguf._add_latent_halves", whole)
    for width in "key", "value":
        monkeypatch.setattr(GGUFWriter, f"add_{width}_length_mla", getattr(GGUFWriter, f"add_{width}_length"))
        monkeypatch.setattr(GGUFWriter, f"add_{width}_length", lambda writer, length: None)
    saved(tmp_path, "deepseek_v2")
    file, oracle = write_gguf(tmp_path, tmp_path / "model.gguf", "q8_0")
    assert_agrees(load(file).decoder(ReferenceShim(), context=47), oracle)


def test_the_671b_model_is_planned_from_its_config():
    memory = plan(load(V3, "q8_0").graph(context=64), LaneShim()).memory
    assert memory.weights == pytest.approx(671e9 * 8.5 / 8, rel=0.002)
    assert memory.state == 61 * 64 * (512 + 64) * 2
