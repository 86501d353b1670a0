"""A tiny random model of each family that takes images, with a tokenizer and a chat template."""

import io
import json
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image
from safetensors.numpy import load_file, save_file

from support import families, graphs
from tokenmill.model.forward import record_forward
from tokenmill.model.tensors import TensorFinder
from tokenmill.ops.batch import ImageInputs
from tokenmill.ops.weights import Encoding

_LETTERS = "abcdefghijklmnopqrstuvwxyz .,:?\n"
_SPECIAL = [
    *("<pad>", "<bos>", "<eos>", "<unk>", "<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
    *("<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"),
    *("<start_of_image>", "<image_soft_token>", "<end_of_image>", "<|image|>", "<|image>", "<image|>"),
    *(f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)),
]
IDS = {token: index for index, token in enumerate([*_SPECIAL, *_LETTERS])}
_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<eos>"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


@dataclass(frozen=True)
class Case:
    model_class: str
    text: dict
    vision: dict
    settings: dict
    processor_class: str
    processor: dict
    written: str  # The chat template writes this for an image.


_TEXT = {
    "vocab_size": len(IDS), "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "head_dim": 32,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 2048,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
# As in the published towers, neither the heads nor the MLP are a multiple of 32 wide.
_LAYERS = {"hidden_size": 48, "intermediate_size": 80, "patch_size": 4}
_SIGLIP = _LAYERS | {"num_hidden_layers": 2, "num_attention_heads": 2}
_COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.25, 0.2]}
_QWEN_VISION = _LAYERS | {"depth": 3, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 36}
_QWEN = Case(
    "Qwen3VLForConditionalGeneration",
    {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [7, 5, 4]}},
    _QWEN_VISION | {"deepstack_visual_indexes": [0, 2]},
    {
        "image_token_id": IDS["<|image_pad|>"],
        "video_token_id": IDS["<|video_pad|>"],
        "vision_start_token_id": IDS["<|vision_start|>"],
        "vision_end_token_id": IDS["<|vision_end|>"],
    },
    "Qwen2VLImageProcessorPil",
    _COLOURS | {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 5000}},
    "<|vision_start|><|image_pad|><|vision_end|>",
)
_WINDOWS = {"sliding_window": 96, "layer_types": ["sliding_attention", "sliding_attention", "full_attention"]}
_GEMMA4_VISION = _SIGLIP | {"num_key_value_heads": 2, "head_dim": 24, "position_embedding_size": 256}
_GEMMA4 = Case(
    "Gemma4ForConditionalGeneration",
    _WINDOWS | {"global_head_dim": 64, "hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"},
    _GEMMA4_VISION | {"standardize": True},
    {"image_token_id": IDS["<|image|>"], "boi_token_id": IDS["<|image>"], "eoi_token_id": IDS["<image|>"]},
    "Gemma4ImageProcessorPil",
    {"patch_size": 4, "max_soft_tokens": 70},
    "<|image|>",
)
CASES = {
    "smolvlm": Case(
        "Idefics3ForConditionalGeneration",
        {"model_type": "llama", "architectures": ["LlamaForCausalLM"]},
        _SIGLIP | {"image_size": 16},
        {"image_token_id": IDS["<image>"], "scale_factor": 2, "pad_token_id": 0},
        "Idefics3ImageProcessorPil",
        _COLOURS | {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 16}},
        "<image>",
    ),
    "qwen3_vl": _QWEN,
    "qwen3_5": replace(
        _QWEN,
        model_class="Qwen3_5ForConditionalGeneration",
        text={
            "layer_types": ["linear_attention", "full_attention"] * 2, "num_hidden_layers": 4,
            "mtp_num_hidden_layers": 1, "full_attention_interval": 2, "linear_num_key_heads": 2,
            "linear_num_value_heads": 2, "linear_key_head_dim": 32, "linear_value_head_dim": 32,
            "rope_parameters": {
                "rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2],
            },
        },
        vision=_QWEN_VISION,
    ),
    "gemma3": Case(
        "Gemma3ForConditionalGeneration",
        {"sliding_window": 96, "sliding_window_pattern": 6, "num_hidden_layers": 6, "query_pre_attn_scalar": 32},
        _SIGLIP | {"image_size": 32, "vision_use_head": False},
        {
            "mm_tokens_per_image": 16,
            "image_token_index": IDS["<image_soft_token>"],
            "boi_token_index": IDS["<start_of_image>"],
            "eoi_token_index": IDS["<end_of_image>"],
        },
        "Gemma3ImageProcessorPil",
        _COLOURS | {"size": {"height": 32, "width": 32}, "image_seq_length": 16},
        "<start_of_image>",
    ),
    "gemma4": _GEMMA4,
    "gemma4-small": replace(
        _GEMMA4,
        text=_WINDOWS
        | {"global_head_dim": 64, "hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": len(IDS)},
        vision=_GEMMA4_VISION | {"use_clipped_linears": True},
    ),
}  # fmt: skip
# As in SmolVLM-2.2B, a tile is a few pixels larger than its patches.
CASES["smolvlm-large"] = replace(
    CASES["smolvlm"],
    vision=_SIGLIP | {"image_size": 18},
    processor={"size": {"longest_edge": 36}, "max_image_size": {"longest_edge": 18}},
)


def picture(width, height, seed=0):
    """Gives an image with smooth colours and some noise, so that both its layout and its scaling matter."""
    random = np.random.default_rng(seed)
    smooth = Image.fromarray(random.integers(0, 200, (4, 5, 3), np.uint8)).resize((width, height))
    return Image.fromarray(np.asarray(smooth) + random.integers(0, 50, (height, width, 3), np.uint8))


def png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def save_tower_model(name, folder):
    """Saves the case's model in the folder, and returns transformers' model."""
    import torch
    import transformers

    case = CASES[name]
    model_class = getattr(transformers, case.model_class)
    settings = {"text_config": _TEXT | case.text, "vision_config": case.vision} | case.settings
    torch.manual_seed(0)
    model = model_class(
        model_class.config_class(**json.loads(json.dumps(settings)), attn_implementation="eager")
    ).eval()
    with torch.no_grad():
        families._randomize(model)
        for key, tensor in model.state_dict().items():
            if key.endswith(("put_min", "put_max", "std_scale", "std_bias")):
                tensor.uniform_(1, 2).mul_(-1 if key.endswith("min") else 1)
            elif key.endswith("mm_input_projection_weight"):  # llama.cpp's converter always stores this in F16.
                tensor.copy_(tensor.half())
            elif "patch_embed" in key and tensor.ndim > 3:
                tensor.normal_(0, tensor[0].numel() ** -0.5)
    model.save_pretrained(folder)
    if name == "gemma3":  # The published files have a level that transformers has since dropped.
        tensors = load_file(folder / "model.safetensors")
        families._renamed(tensors, (r"^vision_tower\.", "vision_tower.vision_model."))
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    image_processor(name).save_pretrained(folder)
    _save_tokenizer(folder, case.written)
    return model


def image_processor(name):
    import transformers

    return getattr(transformers, CASES[name].processor_class)(**json.loads(json.dumps(CASES[name].processor)))


def _save_tokenizer(folder, written):
    from tokenizers import Tokenizer, decoders, models

    tokenizer = Tokenizer(models.BPE(IDS, [], unk_token="<unk>"))
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "<eos>", "pad_token": "<pad>", "chat_template": _TEMPLATE.replace("IMAGE", written)}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def features_of(loaded, pixels):
    encoding = loaded.encode(pixels)
    while not encoding.is_done:
        encoding.step()
    return encoding.features


def logits_of(checkpoint, tower, backend, ids, images):
    """Gives our logits in F32 for every token of a prompt in which the images' layouts already stand."""
    from tokenmill.cache import CacheManager
    from tokenmill.runner.steps import SamplingMetadata, prepare_cache, scoring, to_batch
    from tokenmill.scheduler import Scheduler, Sequence

    layouts, loaded = [tower.layout(*image.size) for image in images], tower.load(backend)
    features = [features_of(loaded, tower.prepare(*each)) for each in zip(images, layouts, strict=True)]
    ids = np.array(ids, np.int32)
    rows = np.flatnonzero(ids == IDS[tower.token]).astype(np.int32)
    coordinates, lookahead = np.arange(len(ids), dtype=np.int32).repeat(3).reshape(-1, 3), np.zeros_like(ids)
    ends = np.cumsum([layout.num_tokens for layout in layouts])
    for layout, own in zip(layouts, np.split(rows, ends[:-1]), strict=True):
        if tower.looks_ahead:
            lookahead[own] = own[-1] - own
        if tower.has_axes:
            coordinates[own] = coordinates[own[0]] + layout.coordinates
            coordinates[own[-1] + 1 :] -= len(own) - layout.coordinates.max() - 1
    if tower.filler_token is not None:
        ids[rows] = tower.filler_token

    spec = families.spec_of(checkpoint)
    graph = record_forward(spec, TensorFinder(spec.tensors, checkpoint.tensors), with_images=True)
    runner = graphs.load(backend, graph, {w: Encoding("F32") for w in graph.weights() if len(w.shape) == 2}, blocks=64)
    cache = CacheManager(graph.cache_groups, graphs.pools_for(graph, "F32", 64), has_encoder=False)
    scheduler = Scheduler(cache, max_running=1)
    scheduler.add(Sequence(ids))
    step = scheduler.schedule(prefill_budget=4096)
    prepare_cache(runner, cache, step)
    batch = to_batch(cache, step, SamplingMetadata([scoring(0)], keep_logits=True))
    batch.output_rows, batch.sampling_rows = np.arange(len(ids), dtype=np.int32), batch.sampling_rows.repeat(len(ids))
    batch.images = ImageInputs(rows, np.concatenate(features), coordinates, lookahead)
    return runner.run(batch).logits
