// Sliding-window attention.
#pragma once
