"""The state per device of two large ViTs, from their steps lowered for 8 devices on shapes alone."""

import kitlib as kit

NETWORKS = {"ViT-L": "vit_large_patch16_224", "ViT-H+": "vit_huge_plus_patch16_dinov3"}
CONFIG = kit.Config(weights=None, size=64, batch_size=8, optimizer="adamw", ema=0.999)


def graph_of(name: str) -> str:
    """Unchecked, and of weights that are never filled in."""
    import timm
    import torch

    from kitlib.models.translation.exporting import Features, export

    with torch.device("meta"):
        network = timm.create_model(name, num_classes=0, img_size=CONFIG.size)
    return export(Features(network.to_empty(device="cpu")), (CONFIG.size,) * 2, name)[0].to_json()


def main() -> None:
    hardware = kit.setup(simulate=8)
    import jax

    from kitlib.config.blueprint import Blueprint
    from kitlib.config.footprint import size_of
    from kitlib.engine.step import TrainingStep
    from kitlib.hardware.mesh import Placement
    from kitlib.tasks.kinds import Binary

    for title, name in NETWORKS.items():
        graph = graph_of(name)
        for shard in (False, True):
            config = CONFIG.replace(backbone=f"timm:{name}", shard=shard)
            blueprint = Blueprint(config, Binary(("0", "1")), {}, graph)
            step = TrainingStep.of_shapes(blueprint, "bfloat16", Placement(hardware))
            state, _ = step.lower().out_info
            held = jax.tree.leaves([state, state.weights.trainable])  # The latter stand for the gradients.
            parts = [jax.ShapeDtypeStruct(one.sharding.shard_shape(one.shape), one.dtype) for one in held]
            weights = step.network.logits.count_params()
            print(
                f"{title}, {weights / 1e6:.0f} M weights, {shard=}: {size_of(parts) / 1e9:.2f} GB", flush=True
            )


if __name__ == "__main__":
    main()
