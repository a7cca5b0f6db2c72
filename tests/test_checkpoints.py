"""A checkpoint never answers for, or is extended by, another study."""

import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxfda as fda

KEY = jax.random.key(7)
# Each holds 50 replicates of `study`. The first was written by release 0.1.
SAMPLES = sorted((Path(__file__).parent / "checkpoints").glob("*.npz"), reverse=True)


def study(key, rare=0.0):
    z = jax.random.normal(key, (20,))
    return {
        "mean": jnp.where(z.mean() > 0.4, rare, 0) + z.mean() if rare else z.mean(),
        "above": (z > 1).sum(),
    }


def rewrite(path, header=(), **arrays):
    with np.load(path) as file:
        stored = dict(file)
    np.savez(
        path,
        **stored
        | arrays
        | {"header": json.dumps(json.loads(stored["header"].item()) | dict(header))},
    )


def assert_refused(fn, path, message, replicates=80, key=KEY):
    before = path.read_bytes()
    with pytest.raises(ValueError, match=message):
        fda.monte_carlo(fn, key, replicates, checkpoint=path)
    assert path.read_bytes() == before and not list(path.parent.glob("*.partial"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.npz"


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.stem)
def test_another_releases_file_opens_and_resumes_its_own_study_only(path, sample):
    shutil.copy(sample, path)
    stored, expected = fda.read_checkpoint(path), fda.monte_carlo(study, KEY, 80)
    assert_allclose(stored["mean"], expected["mean"][:50], atol=1e-6)
    assert_array_equal(stored["above"], expected["above"][:50])
    assert 0 < np.sum(stored["mean"] > 0.4) < 5
    for replicates in (50, 80):
        assert_refused(lambda key: study(key, 0.01), path, "another study's", replicates)
    found = fda.monte_carlo(study, KEY, 80, batch_size=8, checkpoint=path)
    assert_array_equal(found["mean"], np.r_[stored["mean"], fda.read_checkpoint(path)["mean"][50:]])
    assert_allclose(found["mean"], expected["mean"], atol=1e-6)


def test_the_same_study_is_not_computed_again(path):
    fda.monte_carlo(study, KEY, 4, checkpoint=path)
    rewrite(path, result_0=np.full(4, -1, np.int32))
    assert (fda.monte_carlo(study, KEY, 6, checkpoint=path)["above"] < 0).tolist() == [1] * 4 + [
        0
    ] * 2


@pytest.mark.parametrize(
    "limit",
    [
        lambda k: jax.jit(lambda: jnp.asarray(np.r_[np.zeros(5000), k, np.zeros(5000)]).sum())(),
        lambda k: jax.lax.fori_loop(0, 2, lambda i, x: x + jnp.asarray(np.full(2, k))[i], 0.0),
        lambda k: 1 + k * 2e-7,
    ],
)
def test_a_change_that_no_replicate_has_shown_yet_is_refused(path, limit):
    def capped(k):
        return lambda key: jnp.minimum(jax.random.normal(key), 6 * limit(k))

    for replicates in (4, 6):
        fda.monte_carlo(capped(1), KEY, replicates, checkpoint=path)
    assert_refused(capped(2), path, "another study's")


def test_a_callback_hides_no_change(path):
    def calling(value):
        shape = jax.ShapeDtypeStruct((), np.float32)
        return lambda key: jax.pure_callback(
            lambda: np.float32(value), shape, vmap_method="sequential"
        )

    for replicates in (4, 6):
        fda.monte_carlo(calling(1), KEY, replicates, checkpoint=path)
    assert_refused(calling(2), path, "another study's")


def test_a_damaged_file_gets_a_clear_error(path):
    fda.monte_carlo(study, KEY, 50, checkpoint=path)
    whole = path.read_bytes()
    where = whole.index(fda.read_checkpoint(path)["mean"].tobytes())
    for damage in (
        lambda: path.write_bytes(b""),
        lambda: path.write_bytes(whole[: len(whole) // 2]),
        lambda: path.write_bytes(whole[:where] + b"XXXX" + whole[where + 4 :]),
        lambda: rewrite(path, result_0=np.zeros(7, np.int32)),
        lambda: rewrite(path, result_1=np.zeros((50, 2), np.float32)),
        lambda: rewrite(path, result_1=np.array([None] * 50)),
        lambda: rewrite(path, {"results": 3}),
    ):
        path.write_bytes(whole)
        damage()
        assert_refused(study, path, "not a readable")
        with pytest.raises(ValueError, match="corrupt"):
            fda.read_checkpoint(path)


def test_a_save_keeps_the_files_mode_and_links(tmp_path, path):
    link, ordinary = tmp_path / "link.npz", tmp_path / "ordinary"
    link.symlink_to(path)
    ordinary.touch()
    fda.monte_carlo(study, KEY, 4, checkpoint=link)
    assert path.stat().st_mode == ordinary.stat().st_mode
    path.chmod(0o640)
    fda.monte_carlo(study, KEY, 6, checkpoint=link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640
    assert len(fda.read_checkpoint(path)["mean"]) == 6


def test_any_results_can_be_read_back(tmp_path):
    def nested(key):
        z = jax.random.normal(key, (2,))
        return {"fit": fda.Spells(z, z > 0, z.astype(jnp.bfloat16)), "keys": [key]}

    for replicates in (2, 3):
        found = fda.monte_carlo(nested, KEY, replicates, checkpoint=tmp_path)
    stored = fda.read_checkpoint(tmp_path)
    assert list(stored) == ["fit.number", "fit.longest", "fit.mean", "keys.0"]
    assert_array_equal(stored["fit.mean"], found["fit"].mean)
    assert_array_equal(stored["keys.0"], jax.random.key_data(found["keys"][0]))
    fda.monte_carlo(jax.random.normal, KEY, 2, checkpoint=tmp_path / "lone.npz")
    assert list(fda.read_checkpoint(tmp_path / "lone.npz")) == ["result"]
