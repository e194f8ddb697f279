"""Local tasks through lm-evaluation-harness, against its own class for transformers' models."""

import json

import pytest
import transformers
from lm_eval import simple_evaluate
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from shims import ShimsError
from shims.harness import ShimsLM
from tests.support.checkpoints import CORPUS

CONTEXT = 64
DOCUMENTS = [
    {"question": "The sky is", "choices": [" blue", " the long ones", " déjà vu"], "answer": 0, "text": CORPUS},
    {"question": CORPUS, "choices": ["1", "2", " to go"], "answer": 2, "text": "The air scatters light."},
    {"question": "It's ", "choices": ["12345 metres", "333"], "answer": 1, "text": "a"},
]
TASKS = {
    "choice": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"},
    "bare": {"output_type": "loglikelihood", "doc_to_text": "", "doc_to_target": "{{choices[0]}}"},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{text}}"},
    "answer": {
        "output_type": "generate_until",
        "doc_to_target": "{{text}}",
        "generation_kwargs": {"until": ["e", "\n"], "max_gen_toks": 12, "do_sample": False},
    },
}


@pytest.fixture(scope="module")
def responses(tmp_path_factory):
    """Runs every task, and gives what the model said to each request."""
    folder = tmp_path_factory.mktemp("tasks")
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, DOCUMENTS)))
    files = {"data_files": {"test": str(folder / "data.jsonl")}, "cache_dir": str(folder / "cache")}
    common = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test", "doc_to_text": "{{question}}"}
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, "target_delimiter": ""} | common | task))
    manager = TaskManager(include_path=str(folder), include_defaults=False)

    def run(model, **options):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("datasets.config.HF_HUB_OFFLINE", True)
            patch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)  # it runs pip, for seconds
            found = simple_evaluate(model, tasks=list(TASKS), task_manager=manager, bootstrap_iters=0, **options)
        return {
            name: [answer for sample in samples for (answer,) in sample["resps"]]
            for name, samples in found["samples"].items()
        }

    return run


@pytest.mark.parametrize("checkpoint", ["tiny", "tiny_with_bos"])
def test_every_kind_of_request_gets_the_harnesss_own_answer(request, responses, checkpoint):
    folder, oracle = request.getfixturevalue(checkpoint)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    wanted = responses(HFLM(oracle, tokenizer=tokenizer, max_length=CONTEXT, device="cpu"))
    arguments = f"pretrained={folder},max_length={CONTEXT},chip=reference"
    got = responses("shims", model_args=arguments, batch_size=4, device="cpu")

    assert got["answer"] == wanted["answer"] and any(got["answer"])
    assert got["rolling"] == pytest.approx(wanted["rolling"], rel=1e-5)
    for name in "choice", "bare":
        assert got[name] == [(pytest.approx(total, rel=1e-5), greedy) for total, greedy in wanted[name]]


def asking(*arguments):
    return [Instance("loglikelihood", {}, arguments, 0)]


def test_a_greedy_continuation_is_known_and_a_stop_string_ends_an_answer(tiny):
    model = ShimsLM(tiny[0], "reference", max_length=CONTEXT)
    context = model.tok_encode("The sky is")
    greedy = tiny[1].generate(transformers.BatchEncoding({"ids": [context]}, tensor_type="pt")["ids"], max_new_tokens=4)
    continuation = greedy[0, len(context) :].tolist()
    scores = model._loglikelihood_tokens([(None, context, each) for each in (continuation, [*continuation[:-1], 7])])
    assert [is_greedy for _, is_greedy in scores] == [True, False]

    (whole,) = model.generate_until(asking("The sky is", {"max_gen_toks": 12}))
    (cut,) = model.generate_until(asking("The sky is", {"max_gen_toks": 12, "until": [whole[5:8]]}))
    assert cut == whole.partition(whole[5:8])[0] != whole


def test_bad_requests_are_named(tiny):
    model = ShimsLM(tiny[0], "reference", max_length=CONTEXT)
    with pytest.raises(ShimsError, match="does not fit max_length=64"):
        model.loglikelihood(asking("The", CORPUS))
    with pytest.raises(ShimsError, match="leaves no room for a prompt"):
        model.generate_until(asking("The", {}))
    with pytest.raises(ShimsError, match="generation option 'num_beams'"):
        model.generate_until(asking("The", {"num_beams": 2}))
    with pytest.raises(ShimsError, match="knob 'speed'"):
        ShimsLM(tiny[0], speed=2)
