// The gated delta rule.
#pragma once
