import random

import pytest
from support.examples import losses_in, run_example


def test_the_loss_curve_is_the_same_on_one_and_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    rng, words = random.Random(0), "one two three four five six".split()  # noqa: SIM905
    paragraphs = [" ".join((words * 5)[: rng.randint(2, 30)]) for _ in range(21)]
    (tmp_path / "text.txt").write_text("\n\n".join(paragraphs))

    def make_tiny_model():
        import tokenizers
        import transformers

        vocabulary = {word: index for index, word in enumerate(words)}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "one"))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path / "tiny")
        config = transformers.GPT2Config(vocab_size=6, n_positions=32, n_embd=16, n_layer=1, n_head=2)
        transformers.set_seed(0)
        transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "tiny")

    def tune(nproc, *more, **options):
        arguments = [tmp_path / "text.txt", "--model", tmp_path / "tiny", "--no-dropout", "--lr=0.01"]
        return losses_in(run_example(nproc, "language_model.py", *arguments, "--epochs=3", *more, **options))

    alone = tune(1, prepare=make_tiny_model)
    together = tune(2, "--checkpoints", tmp_path / "ckpt", "--save-every=4", "--output", tmp_path / "tuned")
    assert len(alone) == 9 and alone[-1] < 0.8 * alone[0]
    assert together == pytest.approx(alone, abs=1e-4)
    assert (tmp_path / "tuned/model.safetensors").exists()
    assert (tmp_path / "ckpt/step-00000009/model.pt").exists()
