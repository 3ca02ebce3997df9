/* Debian's MPICH 4.0 often hangs in MPI_Finalize over UCX's TCP, with or without ranq: a
 * rank waits to flush a connection to a peer that has stopped listening. Linked into a test
 * program, this skips that last flush. */
void *ucp_disconnect_nb(void *endpoint) {
    (void)endpoint;
    return 0;
}
