import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kitlib as kit
from tests.support import TINY, folder_of, python

# Several hosts keep no compile cache, since they need not share a disk.
pytestmark = [pytest.mark.program, pytest.mark.usefixtures("no_shared_cache")]

HOST = """
import sys
import kitlib as kit

host, port, config, train, test, out = sys.argv[1:]
hardware = kit.setup(simulate=4, hosts=2, host=int(host), coordinator=f"127.0.0.1:{port}")
from kitlib.data.records.records import StoredImages
read, rows = StoredImages.read, []
StoredImages.read = lambda records, own: rows.extend(own) or read(records, own)
train, test = kit.open_records(train), kit.open_records(test)
run = kit.cross_validate(kit.Config.from_json(config), train, test, out=out, folds=[0])
print("\\n", hardware.replicas, hardware.hosts, len(run.oof), len(set(rows)))
"""


@pytest.mark.slow
@pytest.mark.parametrize("shard", [False, True])
def test_two_hosts_with_four_devices_match_one_with_eight(shard, fit, noisy, test, simulate, tmp_path):
    config = TINY.replace(
        epochs=1,
        epoch_size=320,
        augment=kit.Augment.named("light").replace(mixup=1.0),
        tta=2,
        shard=shard,
        learning_rate=1e-3,
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def host(index):
        arguments = (
            index,
            port,
            config.to_json(),
            folder_of(noisy),
            folder_of(test),
            tmp_path / f"host{index}",
        )
        return python(
            "-c",
            HOST,
            *arguments,
            JAX_NUM_CPU_DEVICES="4",
            JAX_COORDINATOR_BIND_ADDRESS=f"127.0.0.1:{port}",
            no_proxy="127.0.0.1",
        )

    with ThreadPoolExecutor() as pool:
        outputs = list(pool.map(host, (0, 1)))
    for output in outputs:
        *facts, rows_read = map(int, output.splitlines()[-1].split())
        assert facts == [8, 2, 50] and rows_read < 85
    assert "steps_per_epoch" in outputs[0] and "steps_per_epoch" not in outputs[1]
    assert not (tmp_path / "host1").exists()

    simulate(8)
    alone, together = (
        fit(config.replace(shard=False), noisy, test, folds=[0]),
        kit.load_run(tmp_path / "host0"),
    )
    assert together.oof["image_name"].equals(alone.oof["image_name"]) and alone.oof["pred"].std() > 0.02
    np.testing.assert_allclose(together.oof["pred"], alone.oof["pred"], atol=1e-3)
    with pytest.warns(kit.KitWarning, match="alone"):
        np.testing.assert_allclose(together.test["pred"], alone.test["pred"], atol=1e-3)


FAILING = """
import sys
import kitlib as kit
from kitlib.hardware.hosts import on_leader

kit.setup(simulate=1, hosts=2, host=int(sys.argv[1]), coordinator=sys.argv[2])
for action in (lambda: 1 / 0, lambda: lambda: "cannot travel"):
    try:
        on_leader(action)
    except Exception as error:
        print("\\nraised", type(error).__name__)
"""


@pytest.mark.slow
def test_any_error_on_the_leader_reaches_the_other_hosts():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    options = {"JAX_NUM_CPU_DEVICES": "1", "JAX_COORDINATOR_BIND_ADDRESS": address, "no_proxy": "127.0.0.1"}
    with ThreadPoolExecutor() as pool:
        outputs = list(
            pool.map(lambda host: python("-c", FAILING, host, address, timeout=200, **options), (0, 1))
        )
    assert all("raised ZeroDivisionError" in output and output.count("raised") == 2 for output in outputs)
