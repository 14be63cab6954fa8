package call

import "hash/fnv"

// A UserOperation is the program's own operation, for AllreduceFunc.
type UserOperation struct {
	// Fold combines each element of next into that of result.
	Fold    func(result, next []byte)
	Element Element
}

// An Element is the type of a UserOperation's elements, in a form that is the same in every binary.
type Element struct {
	Description string
	Hash        uint64 // of the description
}

// NewElement returns the Element with a description.
func NewElement(description string) Element {
	hash := fnv.New64a()
	_, _ = hash.Write([]byte(description)) // a hash takes all
	return Element{description, hash.Sum64()}
}
