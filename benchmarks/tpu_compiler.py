"""What the TPU compiler reports for the training step on v5e-8: memory and bytes accessed, per chip.

    python -m benchmarks.tpu_compiler [row ...]

Nothing runs on a chip. Each row compiles for minutes, and the presets for much longer.
"""

import json
import sys
import time
import warnings

import kitlib as kit
from benchmarks import WORK
from kitlib.runs.preflight import compiler

TARGET = compiler.TARGETS["v5e-8"]
SIZE, PER_CHIP = 256, 32
B0 = kit.Config(backbone="efficientnet_b0", size=SIZE, batch_size=PER_CHIP)
# Only the shapes matter, so no weights are fetched.
VIT_S = B0.replace(backbone="timm:vit_small_patch16_224", weights=None, size=224)
VIT_L = VIT_S.replace(backbone="timm:vit_large_patch16_224", batch_size=8, optimizer="adamw", ema=0.999)
VIT_H = VIT_L.replace(backbone="timm:vit_huge_plus_patch16_dinov3")
CONFIGS = {
    "b0": B0,
    "timm_b0": B0.replace(backbone="timm:efficientnet_b0", weights=None, drop_path=0.2),
    "vit_s": VIT_S,
    "vit_s_remat": VIT_S.replace(remat=True),
    "vit_l": VIT_L,
    "vit_l_sharded": VIT_L.replace(shard=True),
    "vit_h_plus": VIT_H,
    "vit_h_plus_sharded": VIT_H.replace(shard=True, remat=True),
    "winner_2024_preset": kit.Config.preset("winner_2024", weights=None),
    "reference_preset": kit.Config.preset("reference"),
    "winner_preset": kit.Config.preset("winner"),
}
PLAIN_KERAS = {"bare_bfloat16": "mixed_bfloat16", "reference_float32": "float32"}
RATIOS = [
    ("bytes_accessed", "b0", "bare_bfloat16"),
    ("bytes_accessed", "b0", "reference_float32"),
    ("bytes_accessed", "timm_b0", "b0"),
    ("memory", "vit_l_sharded", "vit_l"),
    ("temporaries", "vit_s_remat", "vit_s"),
]
SIIM_FOLD = 26_156  # The reference notebook's training rows in one fold, for the hours.


def kit_row(config: kit.Config) -> dict:
    data = kit.demo_data(WORK / "tpu_compiler", rows=300, test_rows=1, size=16)
    table = kit.read_table(data / "train.csv", id="image_name", target="target", group="patient_id")
    records = kit.write_records(kit.make_folds(table), data / "jpeg/train", data / "records", size=16)
    with warnings.catch_warnings(action="ignore", category=kit.KitWarning):  # Only the shapes matter.
        report = kit.preflight(config.replace(epoch_size=SIIM_FOLD), records)
    print(report)
    if report.fits is None:
        raise SystemExit(1)
    return {**report._figures.get("training", {}), "fits": report.fits, "memory": report.memory_per_chip}


def plain_row(policy: str) -> dict:
    child = compiler.run_python(TARGET, ["-m", __spec__.name, "--plain", policy])
    if child.returncode:
        raise SystemExit(child.stderr.decode())
    return json.loads(child.stdout.splitlines()[-1])


def compile_plain_keras(policy: str) -> dict:
    """Keras's own B0, a sigmoid unit and Adam, on images that arrive ready, in the compute precision."""
    import jax
    import keras
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    keras.config.set_dtype_policy(policy)
    shape = (SIZE, SIZE, 3)
    backbone = keras.applications.EfficientNetB0(
        include_top=False, weights=None, input_shape=shape, pooling="avg"
    )
    model = keras.Sequential([backbone, keras.layers.Dense(1, "sigmoid", dtype="float32")])
    optimizer = keras.optimizers.Adam()
    optimizer.build(model.trainable_variables)

    def loss_of(trainable: list, fixed: list, images: jax.Array, labels: jax.Array) -> tuple:
        outputs, fixed = model.stateless_call(trainable, fixed, images, training=True)
        return keras.losses.binary_crossentropy(labels, outputs, label_smoothing=0.05).mean(), fixed

    def step(state: list, images: jax.Array, labels: jax.Array) -> tuple:
        (loss, fixed), gradients = jax.value_and_grad(loss_of, has_aux=True)(*state[:2], images, labels)
        trainable, slots = optimizer.stateless_apply(state[2], gradients, state[0])
        return [trainable, fixed, slots], loss

    mesh = Mesh(compiler.devices(TARGET), ("batch",))
    everywhere, split = NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec("batch"))
    groups = (model.trainable_variables, model.non_trainable_variables, optimizer.variables)
    state = [[jax.ShapeDtypeStruct(v.shape, v.dtype, sharding=everywhere) for v in group] for group in groups]
    batch = PER_CHIP * TARGET.chips
    images = jax.ShapeDtypeStruct((batch, *shape), backbone.compute_dtype, sharding=split)
    labels = jax.ShapeDtypeStruct((batch, 1), "float32", sharding=split)
    lowered = jax.jit(step, out_shardings=everywhere, donate_argnums=0).lower(state, images, labels)
    return {**compiler.measure(lowered), "text": None}


def main(names: list[str]) -> None:
    rows = {}
    for name in names or [*PLAIN_KERAS, *CONFIGS]:
        began = time.perf_counter()
        row = plain_row(PLAIN_KERAS[name]) if name in PLAIN_KERAS else kit_row(CONFIGS[name])
        rows[name] = {
            key: row.get(key) or float("nan") for key in ("memory", "temporaries", "bytes_accessed")
        }
        memory, temporaries, accessed = rows[name].values()
        print(
            f"== {name}: fits={row['fits']}, {memory / compiler.GIB:.2f} GiB with "
            f"{temporaries / compiler.GIB:.2f} of temporaries, {accessed / 1e9:.2f} GB accessed, "
            f"compiled in {time.perf_counter() - began:.0f} s",
            flush=True,
        )
    for figure, one, other in RATIOS:
        if {one, other} <= set(rows):
            print(f"{figure}, {one} / {other}: {rows[one][figure] / rows[other][figure]:.3f}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--plain"]:
        print(json.dumps(compile_plain_keras(sys.argv[2])))
    else:
        main(sys.argv[1:])
