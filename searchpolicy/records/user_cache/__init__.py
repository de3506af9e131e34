"""The user cache: what builds and searches leave on disk for later processes."""
