"""A plain PyG training loop on `VQADataset`.

python examples/pyg_loop.py [DATA] [EPOCHS]        # without DATA, on the synthetic demo
"""

import sys

import torch
from torch_geometric.loader import DataLoader

import relvqa

data = sys.argv[1] if len(sys.argv) > 1 else None
epochs = int(sys.argv[2]) if len(sys.argv) > 2 else 8
device = "cuda" if torch.cuda.is_available() else "cpu"

train = relvqa.VQADataset(data, "train", graph="semantic")
val = relvqa.VQADataset(data, "val", like=train)
model = relvqa.create_model("regat", dataset=train, size="small").to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)

for epoch in range(1, epochs + 1):
    model.train()
    for batch in DataLoader(train, batch_size=64, shuffle=True):
        batch = batch.to(device)
        # `y` holds the soft targets: the VQA accuracy of each answer.
        loss = torch.nn.functional.cross_entropy(model(batch).logits, batch.y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    model.eval()
    score_sum = 0.0
    with torch.no_grad():
        for batch in DataLoader(val, batch_size=256):
            batch = batch.to(device)
            best = model(batch).logits.argmax(dim=1, keepdim=True)
            score_sum += batch.y.gather(1, best).sum().item()
    print(f"Epoch {epoch}: val accuracy {100 * score_sum / len(val):.1f}")
