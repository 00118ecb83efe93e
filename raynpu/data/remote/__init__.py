"""Reads token files on S3 by byte range.

This does not use fsspec, for three reasons. Its asynchronous filesystems, such as s3fs, cannot be used after a fork,
and loader processes are forked. Its caches have no size limit or checksums, which a cache that all processes of a node
share needs. And a read must wait out an outage while the rank reports the wait, so that it is not taken for a hang.
`client` says why pyarrow is not used either.
"""
