"""The bytes of an archive: records, segments and manifests. docs/format.md describes them."""
