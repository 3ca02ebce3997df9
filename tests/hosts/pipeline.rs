//! The pipeline example, on two hosts.
