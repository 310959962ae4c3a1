# Installs Debian's HIP and names it in the environment. Source it as root, from the root of the checkout.
packages=(hipcc libamdhip64-dev rocm-device-libs clang-19 lld-19 llvm-19 clang-tools-19 libclang-rt-19-dev)
if ! dpkg -s "${packages[@]}" &>/dev/null; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${packages[@]}" >/dev/null
fi

# Debian's device libraries predate gfx942, whose file differs from gfx940's in one constant.
bitcode=$PWD/build/rocm/bitcode
mkdir -p "$bitcode"
cp -u /usr/lib/*/amdgcn/bitcode/*.bc "$bitcode"
llvm-dis-19 -o - "$bitcode/oclc_isa_version_940.bc" | sed s/9400/9402/ |
  llvm-as-19 -o "$bitcode/oclc_isa_version_942.bc"

export HIP_PLATFORM=amd HIPCXX=/usr/lib/llvm-19/bin/clang++
export HIPFLAGS="--rocm-path=/usr --hip-version=5.2.21153 --rocm-device-lib-path=$bitcode"
