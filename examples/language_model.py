"""Fine-tunes a Hugging Face language model on the paragraphs of a text file.

    instep run -n 2 examples/language_model.py book.txt --output tuned

Paragraphs differ in length, so each microbatch's loss is weighed by its tokens. With --no-dropout the loss
curve is the same on any number of ranks.
"""

import argparse
import re
import sys
from pathlib import Path

import torch
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

import instep

IGNORED = -100


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=4, help="sequences at a time, over all ranks")
    parser.add_argument("--accumulate", type=int, default=2, help="batches in an optimizer step")
    parser.add_argument("--max-tokens", type=int, default=128, help="longer paragraphs are split")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--no-dropout", action="store_true")
    parser.add_argument("--checkpoints", metavar="FOLDER", help="save here, and resume from here")
    parser.add_argument("--save-every", type=int, default=100, metavar="STEPS")
    parser.add_argument("--output", metavar="FOLDER", help="write the tuned model here")
    args = parser.parse_args()
    if not args.text.is_file():
        parser.error(f"{args.text} is not a file")
    return args


def read_sequences(path, tokenizer, max_tokens):
    paragraphs = [part.strip() for part in re.split(r"\n\s*\n", path.read_text(encoding="utf-8"))]
    pieces = [
        piece
        for ids in tokenizer(paragraphs, verbose=False)["input_ids"]
        for piece in torch.tensor(ids).split(max_tokens)
    ]
    return [piece for piece in pieces if len(piece) > 1]  # a single token has nothing to predict


def pad(sequences):
    # Padding comes last, and a causal model never looks ahead, so no attention mask is needed.
    inputs = pad_sequence([ids[:-1] for ids in sequences], batch_first=True)
    targets = pad_sequence([ids[1:] for ids in sequences], batch_first=True, padding_value=IGNORED)
    return inputs, targets


def train_step(model, optimizer, microbatches):
    """Returns the mean loss over the tokens of all ranks."""
    loss_sum, token_count = 0.0, 0
    with instep.accumulate(model, microbatches) as window:
        for inputs, targets in window:
            tokens = int((targets != IGNORED).sum())
            logits = model(inputs.to(instep.device()), use_cache=False).logits
            loss = functional.cross_entropy(logits.flatten(0, 1), targets.flatten().to(instep.device()))
            window.backward(loss, weight=tokens)
            loss_sum += loss.detach() * tokens
            token_count += tokens
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return float(instep.mean(loss_sum / max(token_count, 1), weight=token_count))


def main():
    args = parse_arguments()
    instep.init()
    with instep.main_first(per_node=True):  # one download on each node; its other ranks find the cache
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        model = AutoModelForCausalLM.from_pretrained(args.model)
    model = instep.replicate(model.to(instep.device(), torch.float32).train(not args.no_dropout))
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)

    sequences = read_sequences(args.text, tokenizer, args.max_tokens)
    if not sequences:
        sys.exit(f"{args.text} has no text to train on")
    loader = instep.DataLoader(sequences, global_batch_size=args.batch_size, shuffle=True, collate_fn=pad)
    last_step = args.epochs * len(instep.windows(loader, size=args.accumulate))

    state = {"model": model, "optimizer": optimizer, "loader": loader}
    checkpoints = instep.Checkpoints(args.checkpoints) if args.checkpoints else None
    step = (checkpoints and checkpoints.restore(state)) or 0
    while loader.epoch < args.epochs:
        for microbatches in instep.windows(loader, size=args.accumulate):
            loss = train_step(model, optimizer, microbatches)
            step += 1
            if instep.is_main():
                print(f"step {step}/{last_step} loss {loss:.5f}")
            stopping = instep.should_stop()
            if checkpoints and (stopping or step % args.save_every == 0 or step == last_step):
                checkpoints.save(step, state, wait=stopping or step == last_step)
            if stopping:
                sys.exit(instep.STOPPED)

    if args.output and instep.is_main():
        model.save_pretrained(args.output)
        tokenizer.save_pretrained(args.output)


if __name__ == "__main__":
    main()
