"""Reads documents of sentences of words from a Parquet file, and trains a two-level model."""

import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_jagged

WORDS, WIDTH = 50, 32


class Classifier(nn.Module):
    """One layer reads the words of each sentence, and another the sentences of each document."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.words, self.sentences = (
            nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0.0, batch_first=True)
            for _ in range(2)
        )
        self.scores = nn.Linear(WIDTH, 2)

    def forward(self, words: Tensor, weights: Tensor) -> Tensor:
        x = self.embed(words)  # (documents, sentences, words, WIDTH)
        x = self.words(x.flatten(0, 1)).unflatten(0, x.shape[:2])
        x = self.sentences(x.mean(2) * weights[..., None])  # (documents, sentences, WIDTH)
        scores: Tensor = self.scores(x.mean(1))
        return scores


def write_documents(path: Path, count: int = 256) -> None:
    """Random words. A document with the label 1 has the word 0 at the end of each sentence."""

    def sentence(label: int) -> dict[str, object]:
        words = torch.randint(1, WORDS, (int(torch.randint(2, 20, ())),)).tolist()
        return {"words": words + [0] * label, "weight": 0.5 + torch.rand(()).item()}

    labels = [i % 2 for i in range(count)]
    sentences = [[sentence(n) for _ in range(int(torch.randint(1, 9, ())))] for n in labels]
    pq.write_table(pa.table({"label": labels, "sentences": sentences}), path)


def train(path: Path) -> None:
    model = Classifier()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for epoch in range(1, 6):
        for batch in pq.ParquetFile(path).iter_batches(32):
            sentences = torch_jagged.from_arrow(batch["sentences"], levels=2)  # a dict
            scores = model(sentences["words"], sentences["weight"].float())
            loss = F.cross_entropy(scores, torch.tensor(batch["label"].to_pylist()))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.4f}")


if __name__ == "__main__":
    torch.manual_seed(0)
    torch_jagged.enable()
    with tempfile.TemporaryDirectory() as folder:
        write_documents(file := Path(folder, "documents.parquet"))
        train(file)
