"""The settings that stand for those of LightGBM, and for XGBoost's native names."""

from collections.abc import Iterable

_ANSWERS = {
    "max_leaves with grow_policy='lossguide' and max_depth=0": "num_leaves num_leaf max_leaf_nodes",
    "colsample_bytree": "feature_fraction sub_feature",
    "colsample_bynode": "feature_fraction_bynode",
    "subsample": "bagging_fraction sub_row",
    "subsample alone, which draws rows anew for every tree": "bagging_freq subsample_freq",
    "min_child_samples": "min_data_in_leaf min_data min_samples_leaf",
    "min_child_weight": "min_sum_hessian_in_leaf min_hessian",
    "gamma": "min_gain_to_split min_split_gain min_split_loss",
    "reg_alpha": "lambda_l1",
    "reg_alpha for the L1 penalty, quantile_alpha or huber_slope": "alpha",
    "reg_lambda": "lambda_l2 lambda l2_regularization",
    "n_estimators": "num_iterations num_boost_round num_round num_rounds num_trees",
    "learning_rate": "eta shrinkage_rate",
    "early_stopping_rounds": "early_stopping_round early_stopping",
    "eval_metric": "metric metrics",
    "eval_metric, as in 'ndcg@10'": "eval_at ndcg_eval_at",
    "lambdarank_num_pair_per_sample": "lambdarank_truncation_level",
    "scale_pos_weight or sample_weight": "is_unbalance class_weight",
    "max_delta_step": "poisson_max_delta_step max_tree_output",
    "random_state": "seed random_seed bagging_seed feature_fraction_seed",
    "n_jobs": "num_threads nthread",
    "device": "device_type gpu_id",
    "verbosity": "verbose",
    "columns of text or of the category type": "categorical_feature",
    "no setting: gradient-boosted trees are the only kind": "boosting_type boosting booster",
    "no setting: the classes come from the target": "num_class",
    "the method importances(kind)": "importance_type",
}
_INSTEAD = {name: answer for answer, names in _ANSWERS.items() for name in names.split()}


def answer_to(names: Iterable[str]) -> str:
    """What to use in place of those of these names that are another library's; empty if none is."""
    return " ".join(f"For {name}, use {_INSTEAD[name]}." for name in names if name in _INSTEAD)
