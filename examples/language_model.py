"""From JSON Lines with a `text` in each to a tiny language model of bytes. It needs transformers.

python examples/language_model.py "corpus/*.jsonl" stories checkpoint.pt

Stop it at any time, delete documents or add files, and run it again: it goes on with what it has not seen.
"""

import argparse
import os

import numpy as np
import torch
import transformers

import chunkstore as cs
from chunkstore.torch import DataLoader, collate_packed

END_ID = 256


def tokenize(samples: list[dict]) -> list[np.ndarray]:
    return [np.frombuffer(sample["text"].encode(), np.uint8) for sample in samples]


def main() -> None:
    parser = argparse.ArgumentParser()
    for name in ("files", "dataset", "checkpoint"):
        parser.add_argument(name)
    parser.add_argument("--epochs", type=int, default=3)
    arguments = parser.parse_args()

    cs.import_tables(arguments.files, arguments.dataset, append=os.path.exists(arguments.dataset))
    cs.derive(cs.open(arguments.dataset).select("text"), tokenize, into="tokens")
    rows = cs.pack(cs.open(arguments.dataset), "tokens", 128, end_id=END_ID, seed=0)
    loader = DataLoader(rows, 4, shuffle=True, allow_changes=True, collate_fn=collate_packed)

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=END_ID + 1, **sizes))
    optimizer = torch.optim.AdamW(model.parameters(), 0.003)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if os.path.exists(arguments.checkpoint):
        for name, state in torch.load(arguments.checkpoint).items():
            parts[name].load_state_dict(state)

    for epoch in range(loader.epoch, arguments.epochs):
        for batch in loader:
            loss = model(**batch).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            torch.save(
                {name: part.state_dict() for name, part in parts.items()}, f"{arguments.checkpoint}.new"
            )
            os.replace(f"{arguments.checkpoint}.new", arguments.checkpoint)
            print(f"epoch {epoch} loss {loss.item():.3f}", flush=True)


if __name__ == "__main__":
    main()
