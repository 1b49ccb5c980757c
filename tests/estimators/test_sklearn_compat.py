"""Tests of the estimators inside scikit-learn's pipelines and searches."""

from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from dasktree import BaggingClassifier, DecisionTreeClassifier, QUESTClassifier
from tests.helpers.datasets import make_loans


def test_grid_search_tunes_a_tree_in_a_pipeline():
    frame = make_loans(600)
    pipeline = make_pipeline(StandardScaler(), DecisionTreeClassifier())
    search = GridSearchCV(pipeline, {"decisiontreeclassifier__max_depth": [2, None]}, scoring="neg_log_loss")
    assert search.fit(frame[["income", "age"]], frame.grade).best_estimator_[-1].max_depth == 2


def test_grid_search_tunes_the_parameters_of_a_bagged_tree():
    frame, bagging = make_loans(600), BaggingClassifier(QUESTClassifier(pruning=None), 3)
    search = GridSearchCV(bagging, {"estimator__max_depth": [2, None]}, scoring="neg_log_loss")
    assert search.fit(frame[["income", "age"]], frame.grade).best_estimator_.get_depth() == 2
