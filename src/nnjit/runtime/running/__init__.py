"""One run of a plan: its sizes, its working memory and its supervision."""
