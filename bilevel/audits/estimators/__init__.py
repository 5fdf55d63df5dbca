"""scikit-learn estimators and pipelines. A fresh clone reports every number; a learner guides the search."""
