#pragma once

#include "stoker/core/tree.h"
#include "stoker/io/file.h"

namespace stoker::tree {

/// Writes safetensors, atomically; or the format of `torch.save`, if the name ends in .pt or .ckpt.
void save(const Tree& tree, const Path& path);

/// Reads what either language's `save` wrote, or any safetensors file. Throws c10::ValueError if
/// the file is damaged, or holds text, which a Tree cannot.
Tree load(const Path& path);

}  // namespace stoker::tree
