"""The forwards that swapped experts and blocks run, for as long as their plans hold."""
