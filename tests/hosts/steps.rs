//! Steps and direct MPI launch, on hosts.
