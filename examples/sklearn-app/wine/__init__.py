"""An ordinary Flower app with scikit-learn, in which one line is fedflower's."""
