#!/usr/bin/env bash
# Wrote format1.zip. Run it in a checkout of commit b7158d7, with that commit's environment active.
set -euo pipefail
out=/tmp/format1
small="logger=csv trainer.enable_progress_bar=false backbone.name=test_efficientnet width=16 head.depth=1"
learn="$small data.scenes.train=200 data.scenes.val=6 data.repeats=1 optimizer.lr=0.006 trainer.max_epochs=12"
brief="logger=csv width=8 data.scenes.train=24 data.scenes.val=12 trainer.max_epochs=1"

python train.py $learn loss.beta=1 usual.mask_start=0.3 run_dir=$out/run
cp -r $out/run $out/resumed
python train.py resume=$out/resumed trainer.max_epochs=13 trainer.limit_train_batches=3
python -m drone_ood export ckpt=$out/run run_dir=$out/onnx
python eval.py ckpt=$out/onnx run_dir=$out/onnx
python train.py $learn mask=guided neck=sparse_p2 run_dir=$out/guided
python -m drone_ood export ckpt=$out/guided format=weights run_dir=$out/guided
python train.py $brief task=search_retrain shift=time detector.hidden=8 size.search.cells.width=8 \
  size.search.cells.swin_heavy.width=8 size.search.cells.swin_light.width=8 run_dir=$out/nas
python train.py -m $small data.scenes.train=8 data.scenes.val=4 trainer.max_epochs=1 head=dense,ceasc run_dir=$out/sweep

python - $out <<'PY'
import shutil, sys, torch, onnx
from pathlib import Path

out = Path(sys.argv[1])
resumed = torch.load(out / "resumed/checkpoints/last.ckpt")["state_dict"]
torch.save({name: value for name, value in resumed.items() if ".head." in name}, out / "resumed_head.pt")
model = onnx.load(out / "onnx/model.onnx")
for node in model.graph.node:  # their stack traces name local folders
    del node.metadata_props[:]
onnx.save(model, out / "onnx/model.onnx")
for pattern in ("resumed", "**/plots", "onnx/results", "guided/checkpoints", "nas/search/checkpoints", "sweep/*/checkpoints"):
    for folder in list(out.glob(pattern)):
        shutil.rmtree(folder)
for name in ("nas/checkpoints/last.ckpt", "onnx/results.zip", "sweep/multirun.yaml"):
    (out / name).unlink()
shutil.make_archive("format1", "zip", out)
PY
