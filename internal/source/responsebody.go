package source

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"strings"
)

// searchedBytes is how much of a response's body is looked at.
const searchedBytes = 4096

// ReadBody returns the body with a rule applied as it is read, so that an id is
// learned before the client can have it. length is the body's, or -1 if that is not known.
func (r *Response) ReadBody(rule *Rule, body io.ReadCloser, length int64) io.ReadCloser {
	if Compressed(r.Header) {
		r.report(CompressedBody)
		return body
	}
	return &search{ReadCloser: body, response: r, rule: rule, length: length}
}

type search struct {
	io.ReadCloser
	response *Response
	rule     *Rule
	// start is the body so far.
	start  []byte
	length int64
	done   bool
}

func (s *search) Read(p []byte) (int, error) {
	n, err := s.ReadCloser.Read(p)
	if !s.done {
		// One byte more shows whether a match at the limit is whole.
		s.start = append(s.start, p[:min(n, searchedBytes+1-len(s.start))]...)
		ended := errors.Is(err, io.EOF) || int64(len(s.start)) == s.length
		s.done = s.find(ended) || ended || len(s.start) > searchedBytes
		if s.done {
			s.start = nil
		}
	}
	return n, err
}

// find learns the first match in the body, once no further byte can lengthen it.
func (s *search) find(ended bool) (found bool) {
	if s.rule.find != nil {
		id := s.rule.find(s.start)
		s.response.learn(s.rule, issuedID{text: id})
		return id != ""
	}
	match := s.rule.pattern.FindSubmatchIndex(s.start)
	if match == nil || match[2] < 0 || match[3] > searchedBytes || !ended && !s.isWhole(match) {
		return false
	}
	id := string(s.start[match[2]:match[3]])
	if strings.Contains(id, `\`) {
		// A client undoes JSON's escapes. Anything else stays as it is.
		_ = json.Unmarshal([]byte(`"`+id+`"`), &id)
	}
	s.response.learn(s.rule, issuedID{text: id, before: s.start[max(match[2]-1, 0)]})
	return true
}

// isWhole holds if the regexp has matched something after the id, if a line has ended since, or if it decided without looking to the end.
func (s *search) isWhole(match []int) bool {
	if match[1] > match[3] || bytes.IndexByte(s.start[match[3]:], '\n') >= 0 {
		return true
	}
	rest := bytes.NewReader(s.start)
	s.rule.pattern.FindReaderIndex(rest)
	return rest.Len() > 0
}
