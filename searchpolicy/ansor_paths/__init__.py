"""Ansor's module paths. Each file here is imported as `searchpolicy.NAME`, and only re-exports."""
