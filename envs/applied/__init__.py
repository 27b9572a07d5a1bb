"""Problems from operations research, each with an exact optimum or a strong rule."""
