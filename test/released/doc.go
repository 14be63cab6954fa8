// Package released holds this checkout to what each commit in .ci/released promised its
// users. Its tests build that commit, so they need git and have the build tag system.
package released
