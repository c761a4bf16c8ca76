// Sparse MLA and its indexer.
#pragma once
