"""The browser app. Python decides what is shown; the JavaScript in `assets/js` draws it."""
