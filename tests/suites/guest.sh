# shellcheck shell=bash
# The suite that boots a QEMU guest. What runs inside it is in tests/guest.
: "${parts:?is set by tests/run}" "${scratch:?is set by tests/run}"

# boot_guest DISK KERNEL_ARGUMENT...
boot_guest() {
    local share=$scratch/share qemu=$parts/qemu/usr disk=$1
    shift
    rm -f "$share/log" "$share/code"
    LD_LIBRARY_PATH=$qemu/lib/x86_64-linux-gnu:$parts/qemu/lib/x86_64-linux-gnu QEMU_MODULE_DIR=$qemu/lib/x86_64-linux-gnu/qemu \
        timeout 2400 "$qemu/bin/qemu-system-x86_64" -L "$qemu/share/qemu" -L "$qemu/share/seabios" \
        -L /usr/share/qemu -L /usr/share/seabios -accel tcg -cpu qemu64 -smp 2 -m 1024 \
        -nodefaults -display none -nic none -action "reboot=${on_reboot:-shutdown}" -device virtio-rng-pci -serial "file:$share/console" \
        -kernel "$parts/guest/kernel" -initrd "$parts/guest/initrd" \
        -append "root=/dev/vda rw console=ttyS0 quiet panic=1 mitigations=off fsck.mode=skip $*" \
        -drive "file=$disk,format=raw,if=virtio" \
        -virtfs "local,path=$share,mount_tag=host,security_model=none" || true
    cat "$share/log" || cat "$share/console"
}

guest_passes() {
    boot_guest "$@"
    [ "$(cat "$scratch/share/code")" = 0 ]
    note_tested
}

# The packages, under real systemd and cgroup v2, in an emulated machine with no network.
suite_guest() {
    [ "$(uname -m)" = x86_64 ] || skip "the guest is x86-64"
    need_root "building the guest"
    need_packages mmdebstrap e2fsprogs binutils
    need_part qemu unpack_packages qemu qemu-system-x86
    need_built guest tests/guest/build
    need_python_tools
    need_part zig make_venv zig cargo-zigbuild 'ziglang==0.15.*'
    local share=$scratch/share
    PATH=$parts/zig/bin:$PATH systemd/package "$share"
    dpkg-deb --field "$share"/*.deb Depends | grep 'libc6 (>= 2.\(1[0-9]\|2[0-8]\))'
    cp tests/guest/run "$share"
    cc -shared -fPIC -DFOLDER='"/run/nvml"' -o "$share/nvml.so" tests/parts/nvml.c
    guest_passes "$parts/guest/disk,snapshot=on"
    # Cgroup v1 alone, as RHEL 8 has it.
    guest_passes "$parts/guest/disk,snapshot=on" systemd.unified_cgroup_hierarchy=0 systemd.legacy_systemd_cgroup_controller=1

    cp tests/guest/reset "$share/run"
    cp --sparse=always "$parts/guest/disk" "$scratch/disk"
    boot_guest "$scratch/disk"
    # A guest that was reset leaves no exit code.
    [ ! -e "$share/code" ]
    guest_passes "$scratch/disk"

    cp tests/guest/reboot "$share/run"
    on_reboot=reset guest_passes "$parts/guest/disk,snapshot=on"
}
