"""`paceline train` and `paceline generate` on DiffusionGemma."""

import base64
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoTokenizer, DiffusionGemmaForBlockDiffusion, Gemma4ImageProcessorPil

import tiny
import tiny_diffusion
from invoking import assert_refused, paceline
from paceline import pipelines
from paceline.cli.canvas_display import CanvasDisplay
from paceline.diffusion import diffusion_objective
from paceline.pipelines import diffusion_run
from paceline.pipelines.canvas_feeding import CanvasFeed
from paceline.pipelines.progress import silent
from paceline.pipelines.recipe_file import read_recipe
from paceline.pipelines.source import DiffusionSource
from serving import needs_vllm

RECIPE = """\
kind: diffusion
model: model
data: train.jsonl
steps: 4
capacity: 200
rows_per_step: 2
learning_rate: 3e-3
save_every: 2
"""
CPU = torch.device("cpu")


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
def recipe(tmp_path):
    tiny_diffusion.save(tmp_path / "model")
    rows = [{"question": f"Say {n}.", "answer": "ho " * (1 + n % 6)} for n in range(40)]
    write(tmp_path / "train.jsonl", rows)
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    return tmp_path / "recipe.yaml"


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def feed(recipe, *overrides):
    read = read_recipe(recipe, overrides)
    return CanvasFeed.read(read, DiffusionSource.open(read.model), recipe.parent, silent)


@pytest.mark.parametrize("way", [[], ["lora.rank=4", "activation_checkpointing=true"]], ids=str)
def test_the_export_has_the_trained_loss_in_stock_transformers(recipe, way):
    out = recipe.parent / "out"
    result = json.loads(paceline("train", recipe, "--out", out, *way, "--json").stdout)
    first, *_, last = metrics(out)
    stock, data = DiffusionGemmaForBlockDiffusion.from_pretrained(result["model"]), feed(recipe)
    held_out = [data.held_out[item] for row in data.rows(data.held_out) for item in row]

    def collate(*arguments, **key):
        return data.collator(*arguments, phase="eval", **key)

    collate.settings = data.collator.settings
    loss = tiny_diffusion.one_at_a_time(stock, collate, held_out).mean().item()
    assert [last["eval_loss"], result["eval_loss"]] == pytest.approx([loss, loss], rel=1e-4)
    assert loss < first["initial_eval_loss"] - 0.1
    assert last["loss"] == pytest.approx(last["diffusion_loss"] + last["encoder_loss"])


@pytest.mark.parametrize("way", [[], ["lora.rank=4", "lora.dropout=0.1"]], ids=str)
def test_a_run_stopped_by_a_bad_loss_resumes_with_evaluations_to_the_same_bits(
    recipe, way, monkeypatch
):
    whole, parts, calls = recipe.parent / "whole", recipe.parent / "parts", []
    tiny_diffusion.save(recipe.parent / "model", top_k_experts=4)  # Sums of over two have an order.
    way = [*way, "capacity=600"]  # enough for several threads
    pipelines.train(recipe, whole, way)

    def failing(model, batch):
        result = diffusion_objective(model, batch)
        calls.extend([1] * model.training)
        return result._replace(sum_loss=result.sum_loss * (torch.nan if len(calls) > 6 else 1))

    with monkeypatch.context() as patch:
        patch.setattr(diffusion_run, "diffusion_objective", failing)
        stopped = paceline("train", recipe, "--out", parts, *way, "eval_every=1")
    assert_refused(stopped, "Step 4 has loss nan")
    assert pipelines.train(recipe, parts, [*way, "eval_every=1"]).resumed_from == 2
    assert [row["loss"] for row in metrics(parts)] == [row["loss"] for row in metrics(whole)]
    for name in ("checkpoint.safetensors", "model/model.safetensors"):
        ours, theirs = load_file(parts / name), load_file(whole / name)
        torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def test_canvases_count_against_the_capacity_and_no_two_share_their_noise(recipe):
    steps = feed(recipe).steps(0, CPU)
    rows = [*next(steps), *next(steps)]
    assert all(100 < len(row.input_ids) + row.xt.numel() <= 200 for row in rows)
    times = torch.cat([row.t for row in rows])
    assert len(times.unique()) == len(times)


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("loss.variant=elbo", "loss.variant is 'elbo'"),
        ("loss.noise_min=0.9 loss.noise_max=0.1", "noise_min is 0.9 and noise_max is 0.1"),
        ("loss.noise_mn=0", "The nearest is loss.noise_min"),
        ("quant.format=int8", "quant is"),
        ("data=sudoku:9x9", "Name sudoku:4x4 or sudoku:6x6"),
        ("data=sudoku:4x4 eval_data=x", "Take eval_data out"),
        ("model=random lora.rank=2", "nothing for LoRA"),
        ("lora.targets=experts", "no such linear layer"),
        ("kind=sft", "is a diffusion model"),
    ],
)
def test_a_mistake_in_the_recipe_is_named(recipe, override, cause):
    result = paceline("train", recipe, "--out", recipe.parent / "out", *override.split())
    assert_refused(result, cause)


def test_text_that_was_cut_short_is_never_taught_to_end(recipe):
    write(recipe.parent / "train.jsonl", [{"text": "x" * 50}])
    data = feed(recipe, "capacity=20")
    pieces = data.batches(data.train, [[0], [1], [2]], 0, CPU)
    ends = [(len(x.x0), int((x.x0 == tiny_diffusion.EOS).sum())) for x in pieces]
    assert ends == [(2, 0), (2, 0), (2, 7)]


def test_a_model_of_another_kind_is_refused(recipe):
    other = tiny.save(recipe.parent / "llama")
    result = paceline("train", recipe, "--out", recipe.parent / "out", f"model={other}")
    assert_refused(result, "is a llama model, not a DiffusionGemma")


def picture(path, height, width):
    pixels = np.random.default_rng(height).integers(256, size=(height, width, 4), dtype=np.uint8)
    Image.fromarray(pixels).save(path)
    return path


def chat(*content, **columns):
    parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
    turns = [("user", parts), ("assistant", [{"type": "text", "text": "Noise."}])]
    return {"messages": [{"role": role, "content": said} for role, said in turns], **columns}


@pytest.mark.parametrize("form", ["path", "data", "column", "tag", "parquet"])
def test_each_way_to_give_images_has_the_processors_pixels_and_the_templates_text(recipe, form):
    folder = recipe.parent
    wide, tall = picture(folder / "wide.png", 6, 40), picture(folder / "tall.png", 30, 20)
    blank, name = {"type": "image"}, "train.parquet" if form == "parquet" else "train.jsonl"

    def row(*paths):
        names, files = [path.name for path in paths], [path.read_bytes() for path in paths]
        if form == "tag":
            return {"prompt": "See" + "<image>" * len(paths), "answer": "Noise.", "images": names}
        if form == "path":
            return chat(
                "See " if paths else "See", *({"type": "image", "image": name} for name in names)
            )
        if form == "data":
            urls = [f"data:image/png;base64,{base64.b64encode(x).decode()}" for x in files]
            return chat("See", *({"type": "image_url", "image_url": {"url": u}} for u in urls))
        held = names if form == "column" else [{"bytes": x, "path": "gone.png"} for x in files]
        return chat("See", *[blank] * len(paths), images=held)

    shown = [[wide] * 4, [tall], [], [wide, tall]]  # The first is too long, and is left out.
    rows = [row(*paths) for paths in shown]
    if form == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), folder / name)
    else:
        write(folder / name, rows)
    data, tokenizer = (
        feed(recipe, f"data={folder / name}"),
        AutoTokenizer.from_pretrained(folder / "model"),
    )
    batches = data.batches(data.train, [[0], [1], [2]], 0, CPU)
    for paths, batch in zip(shown[1:], batches, strict=True):
        text = tokenizer.apply_chat_template(
            chat("See", *[blank] * len(paths))["messages"], tokenize=False
        )
        assert bool(batch.images) == bool(paths)
        if paths:
            processor = Gemma4ImageProcessorPil.from_pretrained(folder / "model")
            made = processor(list(map(Image.open, paths)), return_tensors="pt")
            assert torch.equal(batch.images.pixel_values, made["pixel_values"])
            runs = [f"<|image>{'<|image|>' * n}<image|>" for n in made["num_soft_tokens_per_image"]]
            text = text.replace("<|image|>", "{}").format(*runs)
        assert tokenizer.decode(batch.input_ids) == text


def test_images_train_the_vision_tower_and_a_changed_one_makes_another_run(recipe):
    folder, name = recipe.parent, "model.encoder.vision_tower.patch_embedder.input_proj.weight"
    picture(folder / "a.png", 8, 8)
    write(folder / "train.jsonl", [chat("See", {"type": "image"}, image="a.png")])
    pipelines.train(recipe, folder / "out", ["steps=1"])
    before, after = (load_file(x / "model/model.safetensors") for x in (folder, folder / "out"))
    assert (before[name] - after[name]).abs().max() > 1e-3
    assert (folder / "out/model/preprocessor_config.json").exists()
    picture(folder / "a.png", 9, 9)
    assert_refused(paceline("train", recipe, "--out", folder / "out"), "differs in data")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (chat("See", images=["a.png"]), "line 1 has an image without its placeholder"),
        (chat({"type": "image"}), "line 1 has an image's placeholder, but no image"),
        (chat({"type": "image", "image": "b.png"}), "b.png is not a file"),
        (chat({"type": "image", "image": "recipe.yaml"}), "line 1: cannot read its image"),
        (chat({"type": "image", "url": "https://example.invalid/a.png"}), "Nothing is downloaded"),
        (chat({"type": "image", "url": "data:image/png;base64,a"}), "not base64"),
        (chat({"type": "image", "image": "a.png"}, {"type": "audio"}), "text or an image"),
        (chat("See <|image|>"), "line 1 has <|image|> in its text"),
        (chat({"type": "image", "image": "../a.png"}), "outside its folder"),
        (chat({"type": "image", "image": "/a.png"}), "outside its folder"),
        (chat({"type": "image", "image": "half.png"}), "line 1: cannot read its image"),
        (chat({"type": "image", "image": "a.tga"}), "line 1: cannot read its image"),
        (chat("See <image>", images=None), "but no image for it"),
        (
            {"prompt": "Draw", "answer": "<image>", "image": "a.png"},
            "line 1 has an image in an answer",
        ),
        ({"input": "<image>", "prompt": "<image>", "images": ["a.png"] * 2}, "in two columns"),
        (chat("See", note="<image>", image="a.png"), "0 image placeholders, but its rows have 1"),
    ],
)
def test_a_row_whose_images_do_not_fit_is_named(recipe, row, cause):
    whole = picture(recipe.parent / "a.png", 8, 8).read_bytes()
    (recipe.parent / "half.png").write_bytes(whole[: len(whole) // 2])
    picture(recipe.parent / "a.tga", 8, 8)
    write(recipe.parent / "train.jsonl", [row])
    assert_refused(paceline("train", recipe, "--out", recipe.parent / "out"), cause)


def test_generate_gives_transformers_answer_and_draws_its_canvas_only_in_a_terminal(
    recipe, monkeypatch
):
    model = recipe.parent / "model"
    stock, tokenizer = DiffusionGemmaForBlockDiffusion.from_pretrained(model), tiny.tokenizer()
    ids = tokenizer("<|start|>user\nHi<|end|><|start|>assistant\n", return_tensors="pt").input_ids
    torch.manual_seed(6)
    expected = stock.generate(ids, max_new_tokens=16).sequences[0, ids.shape[1] :].tolist()
    asking = ["Hi", "--seed", 6, "--max-new-tokens", 16]
    answer = json.loads(paceline("generate", recipe.parent, *asking, "--json").stdout)
    assert answer["token_ids"] == expected[: [*expected, 257].index(257) + 1]
    plain = paceline("generate", model, *asking)
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    drawn = paceline("generate", model, *asking)
    assert (plain.stderr, drawn.stdout) == ("", plain.stdout)
    assert drawn.stderr.count("\x1b[33m") >= 3
    assert_refused(paceline("generate", model, "Hi", "--temperature", 1), "takes no temperature")


def test_the_canvas_shows_escapes_and_markup_as_text(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    canvas = CanvasDisplay()
    canvas("[red]:smile:", "\x1b]0;title\x07")
    canvas.close()
    shown = capsys.readouterr().err
    assert "[red]:smile:" in shown
    assert r"\x1b]0;title\x07" in shown


@pytest.mark.slow
@needs_vllm
def test_real_vllm_denoises_with_the_export_as_transformers_does(recipe):
    export = Path(pipelines.train(recipe, recipe.parent / "out", ["lora.rank=4"]).model)
    script, prompt = Path(__file__).parent / "vllm_cpu" / "canvas.py", [5, 6, 7, 8]
    subprocess.run([sys.executable, script, export, json.dumps(prompt)], check=True, timeout=600)
    seen = load_file(export / "seen.safetensors")

    def error(folder):
        model = DiffusionGemmaForBlockDiffusion.from_pretrained(folder).model
        out = model(torch.tensor([prompt]), decoder_input_ids=seen["canvas"][None].long())
        return (out.last_hidden_state[0] - seen["states"]).abs().max()

    assert error(export) < 1e-3
    assert error(recipe.parent / "model") > 0.1


@pytest.mark.slow
def test_the_sudoku_recipe_learns_to_solve_held_out_puzzles(tmp_path):
    shipped = Path(__file__).parent.parent / "recipes" / "diffusion-cpu.yaml"
    short = ["steps=300", "puzzles=8000", "eval_examples=64", "shape.width=64", "shape.layers=4"]
    result = pipelines.train(shipped, tmp_path, [*short, "learning_rate=5e-3"])
    assert result.solved > 0.1  # One grid in 288 is right by chance.
