from itertools import combinations
from math import comb

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array
from sklearn.exceptions import NotFittedError
from support import cluster, cut_at, mixed_table

import tallywood as tw
from tallywood.kernels.tours import MAX_PATH_FEATURES

X, Y, LABEL = mixed_table(1500)
ROWS = X[:40].assign(colour=X.colour[:40].replace("grey", "unseen"), normal=X.normal[:40].shift())


def goes_left(node, value, known):
    if pd.isna(value) or (node.categories is not None and value not in known[node.feature]):
        return node.missing_left
    return value <= node.threshold if node.categories is None else value in node.categories


def expected_value(nodes, at, row, known):
    """A tree's mean output, given only the features that `row` has."""
    node = nodes[at]
    if pd.isna(node.feature):
        return node.value
    sides = node.left, node.right
    if node.feature in row:
        side = sides[not goes_left(node, row[node.feature], known)]
        return expected_value(nodes, side, row, known)
    total = sum(nodes[side].cover * expected_value(nodes, side, row, known) for side in sides)
    return total / node.cover


def shapley_by_definition(model, row):
    trees = [list(tree.itertuples()) for _, tree in model.trees_to_dataframe().groupby("tree")]
    known, names = model.categories_, list(row)
    worth = {
        frozenset(given): sum(
            expected_value(nodes, 0, {name: row[name] for name in given}, known) for nodes in trees
        )
        for size in range(len(names) + 1)
        for given in combinations(names, size)
    }
    return [
        sum(
            (worth[given | {name}] - worth[given]) / comb(len(names) - 1, len(given)) / len(names)
            for given in worth
            if name not in given
        )
        for name in names
    ]


def test_values_are_shapley_values_by_definition(device):
    model = tw.BoostingRegressor(n_estimators=3, max_depth=6, device=device).fit(X, Y)
    expected = [shapley_by_definition(model, row) for row in ROWS[:8].to_dict("records")]
    np.testing.assert_allclose(model.explain(ROWS[:8])[:, :-1], expected, atol=1e-12)


def test_paths_with_many_features_stay_exact(device):
    rng = np.random.default_rng(0)
    bits = pd.DataFrame(rng.integers(0, 2, (3000, 10)), columns=list("abcdefghij"))
    target = 2.0 ** bits.cumprod(axis=1).sum(axis=1)
    model = tw.BoostingRegressor(n_estimators=1, max_depth=10, reg_lambda=0, device=device)
    rows = bits.loc[[target.idxmax(), 0]]
    assert model.fit(bits, target).importances("count").all()
    expected = [shapley_by_definition(model, row) for row in rows.to_dict("records")]
    np.testing.assert_allclose(model.explain(rows)[:, :-1], expected, atol=1e-11)


def chain(features, device):
    """One tree that sets a feature apart at each level."""
    table = np.concatenate([np.eye(features), np.zeros((features, features))])
    target = np.append(1.0 + np.arange(features) / features, np.zeros(features))
    model = tw.BoostingRegressor(n_estimators=1, max_depth=0, reg_lambda=0, device=device)
    return model.fit(table, target)


def test_the_longest_path_is_explained_and_a_longer_one_refused(device):
    model = chain(MAX_PATH_FEATURES, device)
    assert model.importances("count").all()
    rows = np.tri(MAX_PATH_FEATURES)[::-16]
    np.testing.assert_allclose(model.explain(rows).sum(1), model.predict(rows), rtol=1e-11)
    longer, row = chain(MAX_PATH_FEATURES + 1, device), np.zeros((1, MAX_PATH_FEATURES + 1))
    with pytest.raises(ValueError, match="129 different features"):
        longer.explain(row)
    assert longer.apply(row).shape == (1, 1)


@pytest.mark.parametrize(("target", "shape"), [(LABEL > 0, (7,)), (LABEL, (3, 7))])
@pytest.mark.parametrize("kind", [tw.BoostingClassifier, tw.ForestClassifier])
def test_rows_sum_to_the_margin(device, kind, target, shape):
    model = kind(n_estimators=4, max_depth=5, device=device).fit(X, target)
    values = model.explain(X[:300])
    assert values.shape == (300, *shape)
    margins = model.predict(X[:300], output_margin=True)
    np.testing.assert_allclose(values.sum(-1), margins, atol=1e-12)
    assert model.explain(X[:0]).shape == (0, *shape)


@pytest.mark.parametrize("scale", [0, 1e-140, 1e140])
def test_any_scale_of_target(scale):
    model = tw.BoostingRegressor(n_estimators=3).fit(X.assign(constant=1), Y * scale)
    rows = ROWS.assign(constant=2)
    values = model.explain(rows)
    np.testing.assert_allclose(values.sum(1), model.predict(rows), atol=1e-12 * scale, rtol=0)
    assert not values[:, -2].any()


@pytest.mark.gpu
def test_both_devices_give_the_same_bits():
    model = tw.BoostingClassifier(n_estimators=2, max_depth=9, device="cpu").fit(X, LABEL)
    values, leaves = model.explain(X[:600]), model.apply(X[:600])
    model.set_params(device="cuda")
    np.testing.assert_array_equal(model.explain(X[:600]), values)
    np.testing.assert_array_equal(model.apply(X[:600]), leaves)


def test_dask_frames_stay_lazy_and_keep_their_index():
    frame = X.rename(columns={"count": "bias"}).set_axis(X.index[::-1])
    model = tw.BoostingClassifier(n_estimators=3, device="cpu").fit(frame, LABEL.to_numpy())
    parts = cut_at(frame, [0, 1, 700])
    values, leaves = model.explain(parts), model.apply(parts)
    assert values.npartitions == 4
    assert list(values.columns[5:8]) == ["0:city", "0:bias_", "1:normal"]
    assert set(leaves.dtypes) == {np.dtype("int32")}
    with cluster(1) as client:
        values, leaves = client.gather(client.compute([values, leaves]))
    assert values.index.equals(frame.index)
    np.testing.assert_array_equal(values, model.explain(frame).reshape(len(frame), -1))
    np.testing.assert_array_equal(leaves, model.apply(frame))


def test_dask_arrays_and_files(tmp_path):
    numbers = X[["normal", "skewed", "gappy"]]
    model = tw.BoostingClassifier(n_estimators=2).fit(numbers, LABEL)
    expected = model.explain(numbers)
    lazy = model.explain(da.from_array(numbers.to_numpy(), chunks=((0, 1000, 500), 2)))
    assert lazy.chunks == ((0, 1000, 500), (3,), (4,))
    np.testing.assert_array_equal(lazy.compute(), expected)
    X.to_parquet(tmp_path / "rows.parquet")
    from_file = model.explain(tmp_path / "rows.parquet").compute()
    np.testing.assert_array_equal(from_file, expected.reshape(len(X), -1))


def test_apply_names_the_leaves_that_make_the_prediction(device):
    model = tw.BoostingClassifier(n_estimators=7, device=device).fit(X, LABEL)
    nodes, leaves = model.trees_to_dataframe().set_index(["tree", "node"]), model.apply(ROWS)
    reached = [nodes.loc[tree].loc[leaves[:, tree]] for tree in range(21)]
    assert all(own.feature.isna().all() for own in reached)
    sums = np.reshape([own.value for own in reached], (7, 3, -1)).sum(axis=0).T
    margins = model.predict(ROWS, output_margin=True)
    np.testing.assert_allclose(sums + model.model_.ensemble.base, margins)


def test_importances_total_the_splits():
    model = tw.BoostingRegressor(n_estimators=5).fit(X.assign(constant=1), Y)
    splits = model.trees_to_dataframe().groupby("feature", observed=False)
    totals = {"gain": splits.gain.sum(), "cover": splits.cover.sum(), "count": splits.size()}
    for kind, expected in totals.items():
        assert model.importances(kind).to_dict() == pytest.approx(expected.to_dict())
    np.testing.assert_allclose(totals["gain"] / totals["gain"].sum(), model.feature_importances_)
    with pytest.raises(ValueError, match="gain, count, cover"):
        model.importances("weight")


def test_an_unfitted_model_says_so():
    model = tw.BoostingRegressor()
    for method in (model.explain, model.apply, model.export, model.importances):
        with pytest.raises(NotFittedError):
            method(X)


@pytest.mark.parametrize("target", [LABEL > 0, LABEL])
def test_linear_values_are_terms_about_their_means(device, target):
    frame, weights = X[["colour", "normal", "city", "count"]], 1.0 + X.index % 3
    model = tw.LogisticRegression(device=device).fit(frame, target, weights)
    values, margins = model.explain(frame), model.predict(frame, output_margin=True)
    np.testing.assert_allclose(values.sum(-1), margins, atol=1e-12)
    np.testing.assert_allclose(np.average(values[..., :-1], 0, weights), 0, atol=1e-12)
    moved = model.explain(frame.assign(normal=0.0, colour="unseen"))
    np.testing.assert_array_equal(moved[..., 2:], values[..., 2:])


def test_linear_values_of_sparse_rows(device):
    dense = X[["normal", "count"]].clip(lower=0).to_numpy()
    model = tw.GLMRegressor(device=device).fit(dense, Y)
    expected = (dense - dense.mean(axis=0)) * model.coef_
    np.testing.assert_allclose(model.explain(csr_array(dense))[:, :-1], expected, atol=1e-12)
