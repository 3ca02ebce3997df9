#cloud-config
# User data for a VM made from an image in which ranq-agent is enabled. The agent joins as
# soon as this file appears.
write_files:
  - path: /etc/ranq/join-token
    owner: root:root
    permissions: "0600"
    content: |
      PUT THE OUTPUT OF `ranq token create --pool POOL --ttl 1d` HERE
