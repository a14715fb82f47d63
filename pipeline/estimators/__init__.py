"""The scikit-learn classes. They check input and call inward."""
