"""Predictions whose costs are written down rather than timed, so that their figures can be worked out by hand."""

import json
from unittest.mock import patch

from tokenmill.bench.settings import BenchSettings
from tokenmill.config.settings import ModelSettings, Settings
from tokenmill.predict.calibration import Calibration
from tokenmill.predict.deployment import make_deployment
from tokenmill.predict.predictor import Predictor
from tokenmill.predict.step_cost import Curve, MixerCost, StepCost

CONFIG = {
    "model_type": "llama",
    "vocab_size": 8192,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 6,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
}


def write_config(folder, **changes):
    """Makes a model's folder that has neither weights nor a tokenizer."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    return folder


def linear_cost(step_s, token_s):
    rows = (0, 1, 4096)
    tokens = Curve(rows, (0, *(step_s + token_s * each for each in rows[1:])))
    return StepCost(tokens, Curve((0, 1), (0, 0)), (MixerCost(None, (0,) * 5),))


def costing(cost_of, unsteadiness=0.0, contention=0.0):
    """Replaces the timing. `cost_of` takes a blueprint and a number of threads."""
    return patch(
        "tokenmill.predict.predictor.calibrate",
        lambda blueprint, threads, _: Calibration(
            cost_of(blueprint, threads), "none", 1, 4096, 1, unsteadiness, contention
        ),
    )


def deployment_of(
    source, *, cores=2, memory=8 << 30, rate=None, threads=None, replicas=None, routing="prefix", **model
):
    models = (ModelSettings(source=str(source), **model),)
    settings = Settings(models=models, devices="cpu", threads=threads, replicas=replicas, routing=routing)
    with patch("tokenmill.predict.deployment.usable_cores", lambda: cores):
        return make_deployment(settings, memory, rate)


def predictor_of(**load):
    return Predictor(BenchSettings(**{"url": "", "seed": 1, "warm_up": 0} | load))


def predict(deployment, cost=None, **load):
    with costing(lambda *_: cost or linear_cost(0.05, 0.002)):
        return predictor_of(**load).run(deployment)
