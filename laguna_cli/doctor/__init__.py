"""The checks of `laguna doctor`. This process never imports torch, so they run even when that would crash."""
