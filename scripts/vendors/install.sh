#!/usr/bin/env bash
# Unpack the GPU makers' compilers into a folder, for check.py. No system file changes.
#
#   scripts/vendors/install.sh FOLDER
#
# They are Mesa's Vulkan drivers from Debian unstable, with the stand-ins for kernel drivers that let
# them start without a GPU, and Tint from npm. It needs Debian on x86-64, a C compiler and npm.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
mkdir -p "$1" && cd "$1"

# An apt of our own that believes nothing is installed, and so fetches a whole matching system.
mkdir -p apt/{lists/partial,archives/partial,none}
touch apt/status
mirror=$(apt-get indextargets --format '$(REPO_URI)' | grep -v security | sed -n 1p)
keyring=/usr/share/keyrings/debian-archive-keyring.gpg
echo "deb [signed-by=$keyring] $mirror sid main" >apt/sources.list
cat >apt/config <<CONFIG
Dir::Etc::SourceList "$PWD/apt/sources.list";
Dir::Etc::SourceParts "$PWD/apt/none";
Dir::State::Lists "$PWD/apt/lists";
Dir::State::Status "$PWD/apt/status";
Dir::Cache "$PWD/apt";
Dir::Cache::Archives "$PWD/apt/archives";
Debug::NoLocking "true";
CONFIG
apt-get -qq -c apt/config update
apt-get -qq -c apt/config install --download-only --no-install-recommends \
    mesa-vulkan-drivers mesa-drm-shim libvulkan1 libdrm-dev
for package in apt/archives/*.deb; do
    dpkg --extract "$package" system
done
rm -r apt

# Mesa has such a stand-in for every maker but Intel.
cc -shared -fPIC -Wall -idirafter system/usr/include -I system/usr/include/libdrm \
    "$here/fake_i915.c" -o fake_i915.so

npm install --silent --no-audit --no-fund --ignore-scripts --prefix . webgpu@0.6.2
