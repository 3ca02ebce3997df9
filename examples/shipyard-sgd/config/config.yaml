global_resources:
  volumes:
    shared_data_volumes:
      blobs:
        volume_driver: azureblob
        storage_account_settings: main
        azure_blob_container_name: data
        container_path: $AZ_BATCH_NODE_SHARED_DIR/blobs
        bind_options: ro
