"""Safe access to an archive's folders, and the small files beside the records."""
