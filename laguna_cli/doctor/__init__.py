"""The checks of `laguna doctor`. Only the self-test imports torch here, so the rest run even when that would crash."""
